// Calls the server with the session's token. Paths are relative, so a proxy may put the pool under a prefix.

const TOKEN = "gpupool.session";
const SESSION = "api/v1/console/session";

export const signedIn = () => localStorage.getItem(TOKEN) !== null;

export async function signIn(secret) {
  if (!/^[ -~]+$/.test(secret))
    throw new Error("A key has only plain letters, digits and signs. Copy it again.");
  const reply = await send(SESSION, { method: "POST" }, secret);
  localStorage.setItem(TOKEN, (await reply.json()).token);
}

export async function signOut() {
  await request(SESSION, { method: "DELETE" });
  forget();
}

// Reloading also drops whatever the pages hold, such as a chat.
function forget() {
  localStorage.removeItem(TOKEN);
  location.reload();
}

addEventListener("storage", (event) => {
  if (event.key === TOKEN && !(event.oldValue && event.newValue)) location.reload(); // in another tab
});

async function send(path, { body, ...options }, token) {
  const isJson = body !== undefined && !(body instanceof FormData);
  const headers = { ...options.headers, Authorization: `Bearer ${token}` };
  if (isJson) headers["Content-Type"] = "application/json";
  let reply;
  try {
    const payload = isJson ? JSON.stringify(body) : body;
    reply = await fetch(path, { ...options, headers, body: payload, cache: "no-store" });
  } catch (error) {
    if (error.name === "AbortError") throw error;
    throw new Error("The server does not answer. Check that it is running.");
  }
  if (reply.ok) return reply;
  const fault = await reply.json().catch(() => null); // a proxy's error is not JSON
  const message = fault?.error?.message ?? `The server, or a proxy before it, answered ${reply.status}.`;
  throw Object.assign(new Error(message), { status: reply.status });
}

/** The `Response`. Throws an error whose message is for the user. */
export async function request(path, options = {}) {
  try {
    return await send(path, options, localStorage.getItem(TOKEN));
  } catch (error) {
    if (error.status === 401) forget();
    throw error;
  }
}

export function withQuery(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value !== null && value !== undefined);
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

export const get = async (path, query) => (await request(withQuery(path, query))).json();
export const post = async (path, body, signal) =>
  (await request(path, { method: "POST", body, signal })).json();
export const remove = async (path) => (await request(path, { method: "DELETE" })).json();

/** Saves a reply as a file. A plain link could not carry the token. */
export async function download(path, name) {
  const href = URL.createObjectURL(await (await request(path)).blob());
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export const apiUrl = () => new URL("v1", location.href).href;
