// The pictures that wait beside the message box, which are pasted or dropped there. Each is a data URL.

import {$, element, showError} from "./dom.js";

const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];

let waiting = [];

export function thumbnail(url) {
  return Object.assign(element("img", []), {src: url, alt: "A picture"});
}

export function setPictures(urls) {
  waiting = urls;
  $("#pictures").replaceChildren(...urls.map((url, index) => Object.assign(element("button", thumbnail(url)), {
    type: "button",
    title: "Remove this picture",
    onclick: () => setPictures(urls.filter((_, other) => other !== index)),
  })));
}

export const waitingPictures = () => waiting;

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

async function add(event, files) {
  if (files.length === 0) return;
  event.preventDefault();
  if (!files.every(file => TYPES.includes(file.type))) {
    return showError({message: "a picture must be PNG, JPEG, WebP or GIF"});
  }
  await Promise.all(files.map(dataUrl)).then(urls => setPictures([...waiting, ...urls]), showError);
}

// Word processors copy a picture of their text beside the text.
$("#message").onpaste = event => {
  if (!event.clipboardData.getData("text/plain")) add(event, [...event.clipboardData.files]);
};
$("#message").ondrop = event => add(event, [...event.dataTransfer.files]);
