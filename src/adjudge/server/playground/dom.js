// The user's text only ever enters the page as `textContent` or `value`, never as markup.

export const one = (selector, within = document) => within.querySelector(selector);
export const all = (selector, within = document) => [...within.querySelectorAll(selector)];
export const fromTemplate = (id) => one(`template#${id}`).content.firstElementChild.cloneNode(true);
