// Reads a chat's server-sent events.

import { parseRoute } from "../route.js";

const MOVED = ": moved ";
const BROKE = "The connection broke before the answer ended.";

/** Yields each chunk, and `{ moved: route }` where the answer moved. Throws unless it ends whole. */
export async function* chunks(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error(BROKE);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith(MOVED)) yield { moved: parseRoute(line.slice(MOVED.length)) };
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
