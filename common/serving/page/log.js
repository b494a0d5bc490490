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

// Most words decide. A browser goes by the first letter, and so garbles Arabic that begins "Python".
function directionOf(line) {
  const words = line.split(/\s+/).filter((word) => /\p{L}/u.test(word));
  const share = words.filter((word) => RIGHT_TO_LEFT.test(word)).length / words.length;
  return share > 0.5 ? "rtl" : share < 0.5 ? "ltr" : "auto";
}

log.addEventListener("scroll", () => {
  if (log.scrollHeight - log.scrollTop - log.clientHeight < 40) following = true;
  else if (log.scrollTop < lastScrollTop) following = false;
  lastScrollTop = log.scrollTop;
});

// The log shrinks when the message box grows, or when a phone's keyboard opens.
new ResizeObserver(() => following && scrollToEnd()).observe(log);
