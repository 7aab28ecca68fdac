// Making elements and wording numbers. Users' text only ever becomes text nodes.

const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const whole = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

/** Levels of 255. Only an unchanged file shows 0. */
function levels(value) {
  if (value === null) return "";
  return value === 0 ? "0" : value < 0.01 ? "<0.01" : value.toFixed(value < 1 ? 2 : 1);
}

function showFault(text) {
  Object.assign(byId("fault"), { textContent: text, hidden: !text });
}

/** For screen readers, which hear nothing behind an open dialog. */
function say(text) {
  byId(byId("viewer").open ? "viewer-said" : "said").textContent = text;
}
