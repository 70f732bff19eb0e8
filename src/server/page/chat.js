// The Chat view: sending, streaming, stopping and retrying. The turns and the settings are kept in sessionStorage, so
// they outlive a reload and no other tab sees them.

import {eventsOf, request} from "./api.js";
import {$, showError} from "./dom.js";
import {showMarkdown} from "./markdown.js";
import {setPictures, thumbnail, waitingPictures} from "./pictures.js";

const fields = [...$("#composer").elements].filter(field => field.name);

let turns = [];
let running = null;  // The AbortController of the reply that is streaming.

// A question with its reply, and the element that shows them.
class Turn {
  node = $("#turn").content.firstElementChild.cloneNode(true);
  #isDue = false;
  #pauseMs = 0;

  constructor({question, pictures = [], reasoning = "", answer = "", note = "", speed = "Waiting for the first token…"}) {
    Object.assign(this, {question, pictures, reasoning, answer, note, speed});
    $(".question", this.node).textContent = question;
    $(".pictures", this.node).append(...pictures.map(thumbnail));
    $(".retry", this.node).onclick = retry;
    this.draw();
  }

  toJSON() {
    const {question, pictures, reasoning, answer, note, speed} = this;
    return {question, pictures, reasoning, answer, note, speed};
  }

  // Keeps the end in view, unless the reader has scrolled away from it.
  draw() {
    const page = document.documentElement;
    const follows = this.node.isConnected && !$("#chat").hidden && page.scrollHeight - scrollY - innerHeight < 24;
    const reasoning = $(".reasoning", this.node);
    if (reasoning.textContent !== this.reasoning) reasoning.textContent = this.reasoning;
    $("details", this.node).hidden = !this.reasoning;
    showMarkdown($(".answer", this.node), this.answer);
    $(".note", this.node).textContent = this.note;
    $(".speed", this.node).textContent = this.speed;
    if (follows) scrollTo(0, page.scrollHeight);
  }

  // Drawing parses the whole answer, so a long one is drawn less often, and takes a fifth of the time at most.
  drawSoon() {
    if (this.#isDue) return;
    this.#isDue = true;
    setTimeout(() => {
      const start = performance.now();
      this.draw();
      this.#pauseMs = Math.max(30, 4 * (performance.now() - start));
      this.#isDue = false;
    }, this.#pauseMs);
  }
}

function setTurns(next) {
  for (const turn of turns) if (!next.includes(turn)) turn.node.remove();
  $("#turns").append(...next.map(turn => turn.node).filter(node => !node.isConnected));
  turns = next;
}

function saveChat() {
  // If the page comes back from this, the reply that is streaming will have ended.
  const saved = turns.map(turn => running && turn === turns.at(-1) ? {...turn.toJSON(), note: "Stopped."} : turn);
  const values = Object.fromEntries(fields.map(field => [field.name, field.value]));
  try {
    sessionStorage.setItem("chat", JSON.stringify({turns: saved, values}));
  } catch {
    showError({message: "the browser has no room for this chat, so a reload would lose its end"});
  }
}

export function restoreChat() {
  try {
    const saved = JSON.parse(sessionStorage.getItem("chat")) ?? {turns: [], values: {}};
    for (const field of fields) field.value = saved.values[field.name] ?? "";
    setTurns(saved.turns.map(turn => new Turn(turn)));
  } catch {
    showError({message: "the saved chat cannot be read"});
  }
}

// For the last turn, which has no answer yet.
function chatRequest() {
  const system = $("#system").value.trim();
  const content = ({question, pictures}) => pictures.length === 0 ? question
    : [...pictures.map(url => ({type: "image_url", image_url: {url}})), {type: "text", text: question}];
  const messages = turns.flatMap(
    turn => [{role: "user", content: content(turn)}, {role: "assistant", content: turn.answer}]);
  const numbers = fields.filter(field => field.type === "number" && field.value !== "");
  return JSON.stringify({
    model: $("#model").textContent,
    messages: [...system ? [{role: "system", content: system}] : [], ...messages.slice(0, -1)],
    ...Object.fromEntries(numbers.map(field => [field.name, field.valueAsNumber])),
    stream: true,
    stream_options: {include_usage: true, continuous_usage_stats: true},
  });
}

// The rate leaves out the first token, whose wait is the prompt's.
function speedMeter() {
  const start = performance.now();
  let first, last;
  return ({completion_tokens: tokens, prompt_tokens, prompt_tokens_details: {cached_tokens}}) => {
    if (tokens !== last?.tokens) last = {tokens, time: performance.now()};
    first ??= last;
    const wait = first.time - start;
    const rate = 1000 * (last.tokens - first.tokens) / (last.time - first.time);
    return [
      `${tokens} ${tokens === 1 ? "token" : "tokens"}`,
      ...Number.isFinite(rate) ? [`${rate.toFixed(1)} tokens/s`] : [],
      `first token in ${wait < 1000 ? `${Math.round(wait)}\xa0ms` : `${(wait / 1000).toFixed(1)}\xa0s`}`,
      `${cached_tokens} of ${prompt_tokens} prompt tokens cached`,
    ].join(" · ");
  };
}

async function streamReply(turn, signal) {
  const speedAt = speedMeter();
  const extend = (text, more) => text ? text + (more ?? "") : (more ?? "").trimStart();
  const response = await request("v1/chat/completions", {method: "POST", body: chatRequest(), signal});
  for await (const {choices: [choice], usage} of eventsOf(response)) {
    turn.reasoning = extend(turn.reasoning, choice?.delta.reasoning);
    turn.answer = extend(turn.answer, choice?.delta.content);
    if (usage?.completion_tokens) turn.speed = speedAt(usage);
    if (choice?.finish_reason === "length") turn.note = "Cut off at the token limit.";
    turn.drawSoon();
  }
}

function setRunning(controller) {
  running = controller;
  $("#send").textContent = running ? "Stop" : "Send";
  $("#turns").setAttribute("aria-busy", Boolean(running));
}

// Asks after the turns `earlier`. If nothing comes of it, the chat is as it was and the result is false.
async function ask(earlier, {question, pictures}) {
  const before = turns;
  const turn = new Turn({question, pictures});
  setTurns([...earlier, turn]);
  $("#message").focus();
  $("#error").textContent = $("#announcement").textContent = "";
  scrollTo(0, document.documentElement.scrollHeight);

  setRunning(new AbortController());
  const failure = await streamReply(turn, running.signal).catch(error => error);
  const stopped = running.signal.aborted;
  setRunning(null);
  if (!turns.includes(turn)) return true;  // A new chat has begun.

  if (failure && !stopped) showError(failure);
  if (failure && !turn.answer && !turn.reasoning) {
    setTurns(before);
    return false;
  }
  if (failure) turn.note = stopped ? "Stopped." : "Cut off by an error.";
  turn.draw();
  // Spoken once and whole, since a screen reader cannot keep up with a stream.
  $("#announcement").textContent = `${$(".answer", turn.node).textContent} ${turn.note}`;
  return true;
}

async function send() {
  const message = $("#message");
  const question = message.value;
  const pictures = waitingPictures();
  if (running || !(question.trim() || pictures.length)) return;
  message.value = "";
  setPictures([]);
  // A question that got nothing goes back, to be edited or sent again.
  if (!await ask(turns, {question, pictures})) {
    message.value = [question, message.value].filter(Boolean).join("\n");
    setPictures([...pictures, ...waitingPictures()]);
  }
  saveChat();
}

async function retry() {
  if (running || !$("#composer").reportValidity()) return;
  await ask(turns.slice(0, -1), turns.at(-1));
  saveChat();
}

$("#composer").onsubmit = event => {
  event.preventDefault();
  send();
};
$("#send").onclick = event => {
  if (!running) return;
  event.preventDefault();
  running.abort();
};
$("#message").onkeydown = event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("#composer").requestSubmit();
};
// The browser cannot point at a wrong setting that is folded away.
$("#composer").addEventListener("invalid", () => $("#options").open = true, {capture: true});
$("#new-chat").onclick = () => {
  running?.abort();
  setTurns([]);
  $("#error").textContent = $("#announcement").textContent = "";
  $("#message").focus();
  saveChat();
};
// A phone may discard a hidden tab without another event.
document.addEventListener("visibilitychange", saveChat);
addEventListener("pagehide", saveChat);
// The browser would end the stream itself, and that would look like an error.
addEventListener("beforeunload", () => running?.abort());
