// Shortcuts, tooltips and other comforts. Every page also works without this file.
"use strict";

const all = (selector, within = document) => [...within.querySelectorAll(selector)];

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function closeMenus(except) {
  for (const menu of all(".menu[open]")) if (!menu.contains(except)) menu.open = false;
}

function moveAlongRows(step) {
  const rows = all("[data-row]");
  const at = rows.findIndex((row) => row.contains(document.activeElement));
  rows[Math.max(at + step, 0)]?.focus();
}

let lastKey = "";
document.addEventListener("keydown", (event) => {
  if (event.isComposing || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "Escape") {
    document.querySelector(".menu[open] summary")?.focus();
    closeMenus(null);
    if (event.target.matches("input")) event.target.blur();
  }
  if (event.target.matches("input, select, textarea")) return;
  const keys = lastKey === "g" ? `g${event.key}` : event.key;
  lastKey = keys;
  const target = all("[data-keys]").find((each) => each.dataset.keys === keys);
  if (keys === "j" || keys === "k") moveAlongRows(keys === "j" ? 1 : -1);
  else if (target?.matches("input")) target.select(), target.focus();
  else if (target) target.click();
  else return;
  event.preventDefault();
});
for (const type of ["click", "focusin"]) document.addEventListener(type, (event) => closeMenus(event.target));

for (const button of all("[data-expand]")) {
  button.hidden = false;
  button.addEventListener("click", () => {
    const hops = all(".waterfall details");
    const open = hops.some((hop) => !hop.open);
    for (const hop of hops) hop.open = open;
    button.textContent = open ? "Collapse all" : "Expand all";
  });
}

for (const button of all("[data-back]")) {
  button.hidden = false;
  button.addEventListener("click", () => history.back());
}

// One gesture sends one form. A double click is still counted as one after the page has changed under it.
let sentAt = -Infinity;
addEventListener("pageshow", () => (sentAt = -Infinity));
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("button")?.form?.matches("[method=post]")) event.preventDefault();
});

// What was typed into a form is kept until the next page, in case it is refused or the sign-in has ended.
const typedIn = (form) => all(":is(input:not([type=hidden]), select, textarea)[name]", form);
const identity = (form) =>
  JSON.stringify([form.getAttribute("action"), all("[type=hidden]:not([name=csrf])", form).map((each) => each.value)]);
document.addEventListener("submit", (event) => {
  if (event.defaultPrevented || !event.target.elements.csrf) return;
  if (event.timeStamp - sentAt < 15_000) return event.preventDefault();
  sentAt = event.timeStamp;
  const typed = typedIn(event.target).map(({ value, checked }) => ({ value, checked }));
  sessionStorage.unsent = JSON.stringify({ form: identity(event.target), typed });
});

function restore({ form: wanted, typed }) {
  const form = all("form").find((each) => identity(each) === wanted);
  if (!form) return;
  typed.forEach((state, at) => {
    const box = typedIn(form)[at];
    if (!box) return;
    Object.assign(box, state).dispatchEvent(new Event("input", { bubbles: true }));
    if (state.value) box.closest("details")?.setAttribute("open", "");
  });
  const card = form.closest(".card") ?? form;
  card.before(...all("[data-unsent]"));
  card.scrollIntoView({ block: "center" });
}

// There is always one empty box at the end of a label.
document.querySelector(".hops")?.addEventListener("input", (event) => {
  const boxes = all("input", event.currentTarget);
  if (!boxes.at(-1).value) return;
  const next = Object.assign(boxes.at(-1).cloneNode(), { value: "", ariaLabel: `Expected hop ${boxes.length + 1}` });
  boxes.at(-1).after(next);
});

if (sessionStorage.unsent && document.querySelector(".side")) {
  const cameBack = performance.getEntriesByType("navigation")[0].type === "back_forward";
  if (cameBack || document.querySelector("[data-unsent]")) restore(JSON.parse(sessionStorage.unsent));
  sessionStorage.removeItem("unsent");
}

const tip = document.body.appendChild(Object.assign(element("div", "card tip"), { hidden: true }));
const tipLine = ({ name, value }, ...before) =>
  element("div", "", ...before, element("span", "clip", name), element("b", "", value));
for (const column of all(".column")) {
  column.addEventListener("pointermove", ({ clientX, clientY }) => {
    const pieces = all("[data-name]", column).map((piece) => tipLine(piece.dataset, element("i", `dot ${piece.classList}`)));
    tip.replaceChildren(tipLine(column.dataset), ...pieces);
    tip.hidden = false;
    const fitsRight = clientX + tip.offsetWidth + 32 < innerWidth;
    tip.style.left = `${Math.max(fitsRight ? clientX + 16 : clientX - tip.offsetWidth - 16, 0)}px`;
    tip.style.top = `${Math.min(clientY, innerHeight - tip.offsetHeight - 8)}px`;
  });
  column.addEventListener("pointerleave", () => (tip.hidden = true));
}
