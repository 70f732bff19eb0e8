// Shows an answer's Markdown, for chat.js. A model's text is not trusted, so three things each keep it from running or
// fetching anything: marked reads no HTML, only listed elements are copied from its output, and the page's content
// security policy allows no inline script and no other site.

import {element} from "./dom.js";

const KEPT = new Set("a blockquote br code del em hr li ol p pre strong table tbody td th thead tr ul".split(" "));
// The page's own headings are the first two levels.
const HEADINGS = {h1: "h3", h2: "h3", h3: "h4", h4: "h5", h5: "h6", h6: "h6"};

marked.use({
  breaks: true,
  headerIds: false,
  mangle: false,
  // With no match for a tag, it stays text.
  tokenizer: {html: () => undefined, tag: () => undefined},
});

function link(address, children) {
  if (!/^(https?:\/\/|mailto:)/i.test(address)) return children;
  const anchor = element("a", children);
  return Object.assign(anchor, {href: address, title: address, target: "_blank", rel: "noopener noreferrer"});
}

function copyOf(node) {
  if (node.nodeType === Node.TEXT_NODE) return node.data;
  const name = node.localName;
  const children = [...node.childNodes].flatMap(copyOf);
  if (name === "a") return link(node.getAttribute("href"), children);
  if (name === "img") return link(node.getAttribute("src"), [node.alt || "image"]);
  if (name === "input") return node.checked ? "☑" : "☐";
  if (!KEPT.has(name) && !HEADINGS[name]) return children;
  const copy = element(HEADINGS[name] ?? name, children);
  for (const attribute of ["start", "align"]) {
    if (node.hasAttribute(attribute)) copy.setAttribute(attribute, node.getAttribute(attribute));
  }
  // Browsers offer the clipboard only over HTTPS and on localhost.
  if (name === "pre" && navigator.clipboard) copy.append(element("button", "Copy", "copy"));
  return copy;
}

function blocksOf(text) {
  try {
    const inert = document.createElement("template");
    // Without a last line break, marked misses a code block that is still open, as in a stream.
    inert.innerHTML = marked.parse(`${text}\n`);
    return [...inert.content.children].flatMap(copyOf);
  } catch {
    // Such as quotes that nest deeper than the stack.
    return [element("p", text, "plain")];
  }
}

// Blocks that have not changed stay, with the reader's selection in them.
export function showMarkdown(container, text) {
  const blocks = blocksOf(text);
  let same = 0;
  while (same < blocks.length && container.childNodes[same]?.isEqualNode(blocks[same])) ++same;
  while (container.childNodes.length > same) container.lastChild.remove();
  for (const block of blocks.slice(same)) container.append(block);
}

addEventListener("click", ({target}) => {
  if (target.matches(".copy")) navigator.clipboard.writeText(target.previousSibling.textContent.trimEnd());
});
