// Filtering, and opening the case that the address names.

const results = JSON.parse(document.getElementById("cases").text);
const [article, dialog, filter] = ["#case", "dialog", "#filter"].map((s) => document.querySelector(s));
const links = [...document.querySelectorAll("[data-case]")];
const addresses = results.map((result) => `#${encodeURIComponent(result.id)}`);
let opened = -1;

function openCase(number) {
  opened = number;
  if (number < 0) return dialog.close();
  showCase(article, results[number]);
  if (dialog && !dialog.open) dialog.showModal();
  dialog?.scrollTo(0, 0);
}

function applyFilter() {
  const statuses = [...filter.querySelectorAll(":checked")].map((box) => box.value);
  const words = filter.querySelector("[type=search]").value.toLowerCase().split(/\s+/);
  const shown = results.map(({ id, status, message, notes, lost }) => {
    const text = [id, status, message, ...notes, ...lost].join("\n").toLowerCase();
    return (!statuses.length || statuses.includes(status)) && words.every((word) => text.includes(word));
  });
  for (const link of links) link.hidden = !shown[link.dataset.case];
  const holders = "main > section:not(#absent), section > div > .card, .grid tbody tr";
  for (const holder of document.querySelectorAll(holders)) {
    holder.hidden = !holder.querySelector("[data-case]:not([hidden])");
  }
  const count = shown.filter(Boolean).length;
  filter.querySelector("output").value = count < shown.length ? `${count} of ${shown.length} cases` : "";
}

if (dialog) {
  const follow = () => openCase(addresses.indexOf(location.hash));
  for (const link of links) link.href = addresses[link.dataset.case];
  addEventListener("hashchange", follow);
  dialog.onclick = (event) => event.target === dialog && dialog.close(); // on the backdrop
  dialog.onclose = () => {
    if (dialog.open) return; // another case came first
    opened = -1;
    history.replaceState(null, "", location.href.split("#")[0]);
  };
  filter.oninput = applyFilter;
  filter.onsubmit = (event) => event.preventDefault();
  follow();
} else if (article) {
  openCase(0);
}
matchMedia("(prefers-color-scheme: dark)").onchange = () => opened >= 0 && openCase(opened);
