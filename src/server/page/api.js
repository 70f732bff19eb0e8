// Requests to the server, with the key if there is one. A 401 raises the event "keyneeded", which main.js answers.

export async function request(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = new Headers(options.body ? {"Content-Type": "application/json"} : {});
  // A header is bytes, and fetch takes one character for each.
  if (key) headers.set("Authorization", `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`);
  const response = await fetch(path, {...options, headers}).catch(() => {
    throw new Error("the server cannot be reached");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    sessionStorage.removeItem("key");
    dispatchEvent(new Event("keyneeded"));
    throw new Error(key ? "the server did not accept that key" : "");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `the server answered with status ${response.status}`);
}

export async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedLine = "";
  for (;;) {
    const {value, done} = await reader.read().catch(() => ({done: true}));
    if (done) throw new Error("the connection closed before the reply was complete");
    const lines = (unfinishedLine + value).split("\n");
    unfinishedLine = lines.pop();
    for (const line of lines.filter(line => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
