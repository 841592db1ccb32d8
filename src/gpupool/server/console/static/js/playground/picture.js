// A picture that is attached to a message.

import { h } from "../dom.js";
import { icon } from "../icons.js";

function dataUri(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

/** The pool reads formats that a browser may not, such as HEIC and TIFF. `view` shows those by name. */
export async function readPicture(file) {
  const url = await dataUri(file);
  const decoded = h("img", { src: url }).decode();
  const drawable = await decoded.then(() => true).catch(() => false);
  const view = (alt) =>
    drawable ? h("img", { src: url, alt }) : h("div.file", icon("picture"), h("bdi", file.name));
  return { url, view };
}
