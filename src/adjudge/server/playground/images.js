// The request's images: dropped anywhere on the page, pasted, or picked.

import { fromTemplate, one } from "./dom.js";

const list = one("#images");
const picker = one("#image-files");
const shown = new Map(); // by list item
let serial = 0;

// Each has a serial `number`, its file's `name` and a data `url`.
export const readImages = () => [...shown.values()];

const changed = () => list.dispatchEvent(new Event("input", { bubbles: true }));

const dataUrl = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });

async function add(files) {
  for (const file of files) {
    if (!file.type.startsWith("image/")) throw new Error(`${file.name} is not an image.`);
    const image = { number: ++serial, name: file.name, url: await dataUrl(file) };
    const item = fromTemplate("image");
    Object.assign(one("img", item), { src: image.url, alt: image.name, title: image.name });
    one(".remove", item).onclick = () => {
      shown.delete(item);
      item.remove();
      one("#add-image").focus();
      changed();
    };
    shown.set(item, image);
    list.append(item);
    changed();
  }
}

export function acceptImages(onError) {
  const take = (event, files) => {
    if (!files.length) return;
    event.preventDefault();
    add([...files]).catch(onError);
  };
  const dragging = (on) => document.body.classList.toggle("dragging", on);
  document.ondragover = (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    dragging(true);
  };
  document.ondragleave = () => dragging(false);
  document.ondrop = (event) => {
    dragging(false);
    take(event, event.dataTransfer.files);
  };
  // Office programs copy text together with a picture of it.
  document.onpaste = (event) => {
    if (!event.clipboardData.types.includes("text/plain")) take(event, event.clipboardData.files);
  };
  one("#add-image").onclick = () => picker.click();
  picker.onchange = (event) => {
    take(event, picker.files);
    picker.value = "";
  };
}
