// Filtering, and opening the case that the address names.

const results = JSON.parse(document.getElementById("cases").text);
const [heading, article, dialog, filter, notice] = ["#case h2", "#case article", "dialog", "#filter", "#notice"].map(
  (selector) => document.querySelector(selector),
);
const links = [...document.querySelectorAll("[data-case]")];
const SEARCHED = ["id", "status", "message", "notes", "lost", "device", "transport", "workarounds", "unproven"];
let opened = -1;

function openCase(number) {
  opened = number;
  if (number < 0) return dialog.close();
  showCase(heading, article, results[number]);
  if (!dialog) return;
  if (!dialog.open) dialog.showModal();
  article.scrollTo(0, 0);
  article.focus(); // the link that led here may have been in the case before
}

function applyFilter() {
  const statuses = [...filter.querySelectorAll(":checked")].map((box) => box.value);
  const words = filter.querySelector("[type=search]").value.toLowerCase().split(/\s+/);
  const shown = results.map((result) => {
    const text = SEARCHED.flatMap((name) => result[name]).join("\n").toLowerCase();
    return (!statuses.length || statuses.includes(result.status)) && words.every((word) => text.includes(word));
  });
  for (const link of links) link.hidden = !shown[link.dataset.case];
  const holders = "main > section:not(#absent), section > div > .card, .grid tbody tr";
  for (const holder of document.querySelectorAll(holders)) {
    holder.hidden = !holder.querySelector("[data-case]:not([hidden])");
  }
  const count = shown.filter(Boolean).length;
  filter.querySelector("output").value = count < shown.length ? `${count} of ${shown.length} cases` : "";
}

function idInAddress() {
  try {
    return decodeURIComponent(location.hash.slice(1));
  } catch {
    return location.hash.slice(1); // cut off in the middle of an escape
  }
}

function follow(change) {
  const id = idInAddress();
  const number = results.findIndex((result) => result.id === id);
  const unfinished = document.querySelector("#absent pre")?.textContent.split("\n").includes(id);
  notice.hidden = !id || number >= 0;
  notice.textContent = unfinished ? `The case ${id} did not finish.` : `This report has no case ${id}.`;
  // A new entry of the history notes whether the overview is one step back.
  if (!history.state) {
    history.replaceState({ afterOverview: Boolean(change) && opened < 0 }, "");
    if (!notice.hidden) notice.scrollIntoView({ block: "center" });
  }
  if (dialog) openCase(number);
}

// Closing undoes the step that opened the case, so that no step of Back shows the same page again.
function leaveCase() {
  if (dialog.open || opened < 0) return; // the address has changed already
  opened = -1;
  if (history.state?.afterOverview) history.back();
  else history.replaceState(history.state, "", location.href.split("#")[0]);
}

// A drag that ends on the backdrop is a click on the dialog too.
function closeOnBackdrop() {
  const outside = (event) => event.target === dialog && event.clientX < dialog.getBoundingClientRect().left;
  let pressedOutside = false;
  dialog.addEventListener("pointerdown", (event) => (pressedOutside = outside(event)));
  dialog.addEventListener("click", (event) => {
    if (pressedOutside && outside(event) && event.detail < 2) dialog.close();
  });
}

// The second click of a double click lands on whatever the first one brought up.
function ignoreSecondClick(event) {
  if (event.detail > 1 && event.target.closest("a, dialog form")) event.preventDefault();
}

// The browser scrolls a focused control into view, but knows nothing of the bar that sticks there.
function keepBelowFilter({ target }) {
  if (!target.matches("#filter ~ :not(dialog) :focus-visible")) return;
  target.scrollIntoView({ block: "nearest" });
  const covered = filter.getBoundingClientRect().bottom - target.getBoundingClientRect().top;
  if (covered > 0) scrollBy(0, -covered - 4);
}

if (dialog) {
  filter.hidden = false;
  addEventListener("focusin", keepBelowFilter);
  for (const link of links) link.href = `#${encodeURIComponent(results[link.dataset.case].id)}`;
  closeOnBackdrop();
  dialog.addEventListener("close", leaveCase);
  addEventListener("click", ignoreSecondClick);
  filter.addEventListener("input", applyFilter);
  filter.addEventListener("submit", (event) => event.preventDefault());
  // After Back, the browser fills the form in again once this script has run.
  addEventListener("pageshow", () => setTimeout(applyFilter));
} else if (article) {
  openCase(0);
}
follow();
addEventListener("hashchange", follow);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => opened >= 0 && openCase(opened));
