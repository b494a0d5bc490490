// Draws the conversation. Text reaches the document only as text nodes, so it cannot become markup.

const RIGHT_TO_LEFT = /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]/; // Hebrew, Arabic and others.

const log = document.getElementById("log");
const template = document.getElementById("turn").content.firstElementChild;
let following = true; // Whether the end stays in view. Scrolling up turns this off.
let lastScrollTop = 0;

// `firstSeen` is the index of the oldest turn that the bot still reads.
export function drawTurns(turns, firstSeen) {
  while (log.children.length > turns.length) log.lastChild.remove();
  turns.forEach((turn, index) => {
    const element = log.children[index] ?? log.appendChild(template.cloneNode(true));
    setText(element.querySelector(".user .text"), turn.question);
    setText(element.querySelector(".assistant .text"), turn.reply);
    setText(element.querySelector(".note"), turn.note);
    element.querySelector(".omitted").hidden = index === 0 || index !== firstSeen;
    element.classList.toggle("pending", Boolean(turn.pending));
    element.classList.toggle("failed", Boolean(turn.failed));
  });
  log.setAttribute("aria-busy", Boolean(turns.at(-1)?.pending));
  if (following) scrollToEnd();
}

export function scrollToEnd() {
  following = true;
  log.scrollTop = log.scrollHeight;
}

function setText(element, text) {
  if (element.textContent === text) return;
  if (!RIGHT_TO_LEFT.test(text)) {
    element.textContent = text;
    return;
  }
  const lines = document.createDocumentFragment();
  for (const line of text.split(/(?<=\n)/)) {
    lines.append(Object.assign(document.createElement("div"), { textContent: line, dir: directionOf(line) }));
  }
  element.replaceChildren(lines);
}

// The first word decides, as in a browser. But an Arabic sentence may begin with a name like "Python".
function directionOf(line) {
  const words = line.split(/\s+/).filter((word) => /\p{L}/u.test(word)).map((word) => RIGHT_TO_LEFT.test(word));
  const isMostlyRightToLeft = 3 * words.filter(Boolean).length >= 2 * words.length && words.at(-1);
  return isMostlyRightToLeft ? "rtl" : "auto";
}

log.addEventListener("scroll", () => {
  if (log.scrollHeight - log.scrollTop - log.clientHeight < 40) following = true;
  else if (log.scrollTop < lastScrollTop) following = false;
  lastScrollTop = log.scrollTop;
});

// The log shrinks when the message box grows, or when a phone's keyboard opens.
new ResizeObserver(() => following && scrollToEnd()).observe(log);
