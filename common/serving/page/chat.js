// The page's only state is `messages`, each {role, content, note, failed}. Text reaches the
// document through textContent alone, so nothing that anyone writes can become markup.

const HISTORY_BYTES = 200_000; // Leaves room below the server's limit on a request.
const RETRY_TEMPERATURE = 0.8; // Without sampling, a retry would give the same reply.
const GONE = "The server is gone. Start it again, and this page will reconnect.";

const $ = (id) => document.getElementById(id);
let messages = JSON.parse(sessionStorage.getItem("messages") ?? "[]");
let inFlight = null; // The AbortController of the reply in progress.

class ApiError extends Error {}

function draw() {
  const log = $("log");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  while (log.children.length > messages.length) log.lastChild.remove();
  messages.forEach((message, index) => {
    const [, text, note] = (log.children[index] ?? log.appendChild(bubble(message.role))).children;
    if (text.textContent !== message.content) text.textContent = message.content;
    note.textContent = inFlight && message === messages.at(-1) ? "" : (message.note ?? "");
  });
  if (atEnd) log.scrollTop = log.scrollHeight;
  log.setAttribute("aria-busy", Boolean(inFlight));
  $("send").hidden = Boolean(inFlight);
  $("stop").hidden = !inFlight;
  $("retry").disabled = Boolean(inFlight) || !messages.length;
  try {
    sessionStorage.setItem("messages", JSON.stringify(messages));
  } catch {
    say("This conversation is too long to be kept over a reload.");
  }
}

function bubble(role) {
  const part = (className, textContent = "") =>
    Object.assign(document.createElement("div"), { className, textContent, dir: "auto" });
  const message = Object.assign(document.createElement("div"), { className: `message ${role}` });
  message.append(part("speaker", role === "user" ? "You:" : "Bot:"), part("text"), part("note"));
  return message;
}

function say(status) {
  if ($("status").textContent !== status) $("status").textContent = status;
}

async function call(path, options) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(`v1/${path}`, { ...options, headers, cache: "no-store" });
  $("unlock").hidden = response.status !== 401;
  if (response.status === 401) {
    throw new ApiError(key ? "That key is wrong." : "This server needs its API key.");
  }
  if (!response.ok) throw new ApiError((await response.json()).error.message);
  return response;
}

async function checkServer() {
  try {
    const response = await call("models", { signal: AbortSignal.timeout(10_000) });
    const [run] = (await response.json()).data;
    document.title = $("run").textContent = run.id;
    $("about").textContent = $("about").title = run.description;
    say("");
  } catch (error) {
    say(error instanceof ApiError ? error.message : GONE);
  }
}

// The newest messages that fit in a request, and the last one in any case.
function context() {
  const fitting = [];
  let bytes = 0;
  for (const { role, content } of messages.filter((message) => message.content).reverse()) {
    bytes += new Blob([JSON.stringify({ role, content })]).size;
    if (fitting.length && bytes > HISTORY_BYTES) break;
    fitting.unshift({ role, content });
  }
  return fitting;
}

async function* choices(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The stream ended early.");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error.message);
      yield chunk.choices[0];
    }
  }
}

async function getReply(temperature) {
  const body = JSON.stringify({ messages: context(), stream: true, temperature });
  const reply = { role: "assistant", content: "", note: "Stopped." }; // Until it is complete.
  const request = (inFlight = new AbortController());
  messages.push(reply);
  draw();
  $("log").scrollTop = $("log").scrollHeight;
  $("prompt").focus();
  try {
    const response = await call("chat/completions", { method: "POST", body, signal: request.signal });
    for await (const { delta, finish_reason } of choices(response)) {
      reply.content += delta.content ?? "";
      if (finish_reason) reply.note = finish_reason === "length" ? "Cut off at the length limit." : "";
      draw();
    }
  } catch (error) {
    if (!request.signal.aborted) {
      reply.failed = true;
      reply.note = error instanceof ApiError ? error.message : "The connection was lost.";
      checkServer();
    }
  }
  inFlight = null;
  draw();
}

function stop() {
  inFlight?.abort();
  $("prompt").focus();
}

$("compose").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = $("prompt").value.trim();
  if (inFlight || !content) return;
  $("prompt").value = "";
  messages.push({ role: "user", content });
  getReply();
});

$("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("compose").requestSubmit();
});

$("retry").addEventListener("click", () => getReply(messages.pop().failed ? null : RETRY_TEMPERATURE));
$("stop").addEventListener("click", stop);
document.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && stop());
window.addEventListener("beforeunload", () => inFlight?.abort()); // This is not a failure.

$("new").addEventListener("click", () => {
  stop();
  messages = [];
  draw();
});

$("unlock").addEventListener("submit", async (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim());
  $("key").value = "";
  await checkServer();
  if ($("unlock").hidden) $("prompt").focus();
});

// The server may print a link that ends in #key=KEY. Keep the key, and take it off the screen.
function takeKeyFromLink() {
  const key = new URLSearchParams(location.hash.slice(1)).get("key");
  if (!key) return;
  sessionStorage.setItem("key", key);
  history.replaceState(null, "", location.pathname);
}
window.addEventListener("hashchange", takeKeyFromLink);

takeKeyFromLink();
draw();
checkServer();
setInterval(() => document.hidden || checkServer(), 3000);
