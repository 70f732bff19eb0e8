// Helpers for the document, which the page's other scripts share.

export const $ = (selector, root = document) => root.querySelector(selector);

// Strings become text nodes, and are never parsed as HTML.
export function element(tag, children, className = "") {
  const node = Object.assign(document.createElement(tag), {className});
  node.append(...[children].flat());
  return node;
}

export function showError({message}) {
  $("#error").textContent = message && `Error: ${message}`;
}
