// Starts the page, and chooses among its views: the key's form, the chat and the explanation.

import {request} from "./api.js";
import {restoreChat} from "./chat.js";
import {$, showError} from "./dom.js";
import {showPlan} from "./explain.js";
import {watchLoad} from "./load.js";

let needsKey = false;

function showView() {
  const hasPlan = $("#plan").hasChildNodes();
  const view = needsKey ? "#unlock" : hasPlan && location.hash === "#explain" ? "#explain" : "#chat";
  for (const selector of ["#unlock", "#chat", "#explain"]) $(selector).hidden = selector !== view;
  for (const link of $("nav").children) link.setAttribute("aria-current", link.hash === view);
  $("nav").hidden = needsKey || !hasPlan;
  // An error belongs beside the field that the user is in.
  $(needsKey ? "#unlock button" : "#message").before($("#error"));
  scrollTo(0, view === "#chat" ? document.documentElement.scrollHeight : 0);
  $("#key, #message", $(view))?.focus();
}

async function connect() {
  $("#error").textContent = "";
  try {
    $("#model").textContent = (await (await request("v1/models")).json()).data[0].id;
    showPlan(await (await request("explain")).json());
    needsKey = false;
  } catch (error) {
    showError(error);
  }
  showView();
}

$("#unlock").onsubmit = event => {
  event.preventDefault();
  sessionStorage.setItem("key", $("#key").value.trim());
  $("#key").value = "";
  connect();
};
addEventListener("keyneeded", () => {
  needsKey = true;
  showView();
});
onhashchange = showView;
restoreChat();
connect();
watchLoad();
