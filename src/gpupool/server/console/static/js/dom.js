// Builds elements, and brings a live part of the page up to date. A string always becomes text, never markup.

const SVG_TAGS = new Set(["svg", "path"]);
const handlers = new WeakMap(); // an element's `on…` properties, by name

/** `h("a.button.primary", { onclick }, ...children)`. Null and false are left out. `key` names a row. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  const listeners = {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value === null || value === undefined || value === false) continue;
    if (name.startsWith("on")) listeners[name] = value;
    else if (name === "class") classes.push(value);
    else if (name === "style") for (const pair of Object.entries(value)) element.style.setProperty(...pair);
    else element.setAttribute(name === "key" ? "data-key" : name, value === true ? "" : value);
  }
  if (classes.length) element.setAttribute("class", classes.join(" "));
  listen(element, listeners);
  element.append(...nodes(children));
  return element;
}

/**
 * Makes `parent` hold `content`, keeping the elements that it has where it can, and with them the focus, the
 * selection and whatever is unfolded. So a handler in `content` must not refer to the elements around it.
 */
export function patch(parent, ...content) {
  const spare = Map.groupBy([...parent.childNodes].reverse(), identity);
  const kept = nodes(content).map((fresh) => {
    const old = spare.get(identity(fresh))?.pop();
    return old ? update(old, fresh) : fresh;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of kept) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

const identity = (node) => `${node.nodeName} ${node.classList?.[0] ?? ""} ${node.dataset?.key ?? ""}`;

function nodes(content) {
  const given = content.flat(Infinity).filter((each) => each || each === 0);
  return given.map((each) => (each instanceof Node ? each : document.createTextNode(each)));
}

function listen(element, listeners) {
  for (const name in handlers.get(element)) element[name] = null;
  handlers.set(Object.assign(element, listeners), listeners);
}

function update(old, fresh) {
  if (old === fresh) return old;
  if (old instanceof Text) {
    if (!fresh.data.startsWith(old.data)) old.data = fresh.data;
    else if (fresh.length > old.length) old.appendData(fresh.data.slice(old.length));
    return old;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else if (name === "style")
      old.style.cssText = value; // the security policy forbids the attribute
    else old.setAttribute(name, value);
  }
  listen(old, handlers.get(fresh));
  patch(old, [...fresh.childNodes]);
  return old;
}
