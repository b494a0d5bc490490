// The chat's state and controls. Each tab keeps its chat, its draft and its key over a reload.

import { ApiError, describeModel, replyChunks } from "./api.js";
import { drawTurns, scrollToEnd } from "./log.js";

const MAX_REQUEST_BYTES = 250_000; // A little below the server's limit.
const RETRY_TEMPERATURE = 0.8; // Without sampling, a retry would give the same reply.
const DOUBLE_CLICK_MS = 500;
// After these errors, sending the same message again cannot help.
const REFUSALS = ["context_length_exceeded", "request_too_large", "invalid_value", "invalid_api_key"];

const $ = (id) => document.getElementById(id);
// A turn is {question, reply, note, failed}. The bot reads the turns from `firstSeen` onward.
let { turns, firstSeen } = JSON.parse(sessionStorage.getItem("chat")) ?? { turns: [], firstSeen: 0 };
let key = sessionStorage.getItem("key") ?? "";
let locked = false; // The server needs a key that the page does not have.
let inFlight = null; // While a reply is coming: {controller, text}.
let sendClickedAt = -Infinity;

function draw() {
  const focused = document.activeElement;
  const shown = [...turns];
  if (inFlight) {
    const { question, reply } = shown.pop();
    shown.push({ question, reply: inFlight.text || reply, note: "", pending: true });
  }
  drawTurns(shown, firstSeen);
  $("unlock").hidden = !locked;
  $("compose").hidden = locked;
  $("send").hidden = Boolean(inFlight);
  $("stop").hidden = !inFlight;
  $("retry").disabled = Boolean(inFlight) || !turns.length;
  if (focused.disabled || focused.closest("[hidden]")) focusInput();
}

function focusInput() {
  $(locked ? "key" : "prompt").focus();
}

// `status` is about the server, and `problem` is about the user's last action.
function say(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
}

function save() {
  try {
    sessionStorage.setItem("chat", JSON.stringify({ turns, firstSeen }));
    sessionStorage.setItem("draft", $("prompt").value);
  } catch {
    say("problem", "This conversation is too long to be kept over a reload.");
  }
}

// Returns the messages to send: the answered turns that fit in a request, then the last question.
// `indices` has the turn of each message, and `first` is what `firstSeen` becomes.
function buildContext() {
  const last = turns.length - 1;
  const bytesOf = (value) => new Blob([JSON.stringify(value)]).size;
  const messages = [{ role: "user", content: turns[last].question }];
  const indices = [last];
  let bytes = bytesOf(messages);
  for (let index = last - 1; index >= firstSeen; index--) {
    const { question, reply, note } = turns[index];
    if (note && !reply) continue;
    const pair = [{ role: "user", content: question }, { role: "assistant", content: reply }];
    bytes += bytesOf(pair);
    if (bytes > MAX_REQUEST_BYTES) return { messages, indices, first: indices[0] };
    messages.unshift(...pair);
    indices.unshift(index, index);
  }
  return { messages, indices, first: firstSeen };
}

// Asks for a reply to the last turn. A reply that it already has stays until the new one is whole.
async function getReply(temperature) {
  const turn = turns.at(-1);
  const hadReply = Boolean(turn.reply);
  const { messages, indices, first } = buildContext();
  const request = (inFlight = { controller: new AbortController(), text: "" });
  const { signal } = request.controller;
  if (!hadReply) Object.assign(turn, { note: "Stopped.", failed: false }); // Until it is complete.
  say("problem", "");
  draw();
  save();
  scrollToEnd();
  try {
    let reason;
    for await (const chunk of replyChunks({ messages, temperature }, key, signal)) {
      signal.throwIfAborted();
      request.text += chunk.choices[0].delta.content ?? "";
      reason = chunk.choices[0].finish_reason;
      if (!hadReply) turn.reply = request.text;
      const omitted = chunk.omitted_messages;
      if (request.text || reason) firstSeen = omitted ? indices[omitted] : first;
      draw();
    }
    let note = request.text ? "" : "The reply was empty.";
    if (reason === "length") note = "Cut off at the length limit.";
    Object.assign(turn, { reply: request.text, note, failed: false });
  } catch (error) {
    if (!signal.aborted) showFailure(turn, error, hadReply);
  }
  if (inFlight === request) inFlight = null;
  draw();
  save();
}

function showFailure(turn, error, hadReply) {
  const cause = error instanceof ApiError ? error.message : "The connection was lost.";
  if (hadReply) {
    say("problem", `The retry failed, so the earlier reply is kept. ${cause}`);
  } else if (REFUSALS.includes(error.code) && !turn.reply) {
    turns.pop();
    firstSeen = Math.min(firstSeen, turns.length);
    $("prompt").value = [turn.question, $("prompt").value].filter(Boolean).join("\n");
    say("problem", `Your message was refused, and is back in the message box. ${cause}`);
  } else {
    Object.assign(turn, { note: `Error: ${cause}`, failed: true });
  }
  checkServer();
}

function stop() {
  inFlight?.controller.abort();
}

async function checkServer() {
  const keyUsed = key;
  try {
    const model = await describeModel(keyUsed);
    document.title = $("run").textContent = model.id;
    $("about").textContent = model.description;
    say("status", "");
    setLocked(false);
  } catch (error) {
    if (key !== keyUsed) return;
    if (error.code === "invalid_api_key") {
      setKey("");
      setLocked(true);
      say("status", "This server needs its API key.");
    } else {
      const gone = "The server is gone. Start it again, and this page will reconnect.";
      say("status", error instanceof ApiError ? error.message : gone);
    }
  }
}

function setLocked(value) {
  if (locked === value) return;
  locked = value;
  draw();
  focusInput();
}

function setKey(value) {
  key = value;
  if (key) sessionStorage.setItem("key", key);
  else sessionStorage.removeItem("key");
}

// Keeps a key only once the server has accepted it.
async function tryKey(candidate) {
  if (/\s/.test(candidate)) return say("problem", "A key has no spaces. Paste only the key.");
  if (/[^!-~]/.test(candidate)) return say("problem", "A key has only ASCII letters, digits and punctuation.");
  if (candidate.length < 16) return say("problem", "That key is too short. A key has 16 characters or more.");
  try {
    await describeModel(candidate);
    setKey(candidate);
    say("problem", "");
  } catch (error) {
    const isWrong = error.code === "invalid_api_key";
    say("problem", isWrong ? "That key is wrong." : "The key could not be checked. Enter it again.");
  }
}

// The server may print a link that ends in #key=KEY. This also removes the key from the address.
async function connect() {
  const linkedKey = new URLSearchParams(location.hash.slice(1)).get("key");
  if (linkedKey) {
    history.replaceState(null, "", location.pathname);
    await tryKey(linkedKey);
  }
  await checkServer();
  focusInput(); // Only now is it known whether the user must type a key or a message.
}

$("compose").addEventListener("submit", (event) => {
  event.preventDefault();
  const question = $("prompt").value.trimEnd().replace(/^\s*\n/, ""); // This keeps indentation.
  if (locked || inFlight || !question) return;
  $("prompt").value = "";
  turns.push({ question, reply: "", note: "" });
  getReply();
});

$("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("compose").requestSubmit();
});

// Send and Stop take each other's place, so the second click of a double click must do nothing.
$("send").addEventListener("click", (event) => {
  sendClickedAt = event.timeStamp;
  if (event.detail > 1) event.preventDefault();
});
$("stop").addEventListener("click", (event) => {
  if (event.detail <= 1 && event.timeStamp - sendClickedAt > DOUBLE_CLICK_MS) stop();
  else focusInput();
});

$("retry").addEventListener("click", () => getReply(turns.at(-1).failed ? null : RETRY_TEMPERATURE));

$("new").addEventListener("click", () => {
  stop();
  [turns, firstSeen, inFlight] = [[], 0, null];
  say("problem", "");
  draw();
  save();
  focusInput();
});

$("unlock").addEventListener("submit", async (event) => {
  event.preventDefault();
  const candidate = $("key").value.trim();
  $("key").value = "";
  $("key").focus();
  await tryKey(candidate);
  await checkServer();
});

document.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && stop());
document.addEventListener("visibilitychange", save); // This also fires on a reload.
window.addEventListener("beforeunload", stop); // Otherwise the reply would count as failed.
window.addEventListener("hashchange", connect);

$("prompt").value = sessionStorage.getItem("draft") ?? "";
draw();
await connect();
setInterval(() => document.hidden || checkServer(), 3000);
