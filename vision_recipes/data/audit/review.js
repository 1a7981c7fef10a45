// The script of audit.html. It shows the records of cases.py, and stores the user's decisions.
// A name enters the page only as textContent or as an attribute, so it is never parsed as HTML.
"use strict";

const byId = (id) => document.getElementById(id);
const copyOf = (id) => byId(id).content.firstElementChild.cloneNode(true);
const commas = (number) => number.toLocaleString("en-GB");

const data = JSON.parse(byId("data").textContent);
const STORAGE_KEY = `vision-recipes audit 1 ${data.dataset}`;
const MAX_MATCHES = 50; // classes that are listed at a time

// Decisions

// The steps are the only record: the decisions are replayed from them, and undo drops the last.
// A step is {place, changes}, and a change is {path, action, label}. `action` is keep, relabel or
// remove. `path` and `label.cell` are cells of decisions.csv.
let steps = [];
let decisions = new Map(); // the last change of each path
let onlyInMemory = false; // whether closing the page would lose a step

function setSteps(newSteps) {
  steps = newSteps;
  const changes = steps.flatMap((step) => step.changes);
  decisions = new Map(changes.map((change) => [change.path, change]));
}

function loadSteps() {
  try {
    setSteps(JSON.parse(localStorage.getItem(STORAGE_KEY)) ?? []);
  } catch {
    byId("no-storage").hidden = false;
  }
}

function storeSteps() {
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify(steps));
    onlyInMemory = false;
  } catch {
    onlyInMemory = true; // the storage is full, or switched off
  }
  byId("no-storage").hidden = !onlyInMemory;
}

function labelled(image, label) {
  const action = label.cell === image.label.cell ? "keep" : "relabel";
  return { path: image.cell, action, label };
}

function kept(image) {
  return labelled(image, image.label);
}

function removed(image) {
  return { path: image.cell, action: "remove", label: { name: "", cell: "" } };
}

function describe({ action, label }) {
  return { keep: "kept", relabel: `now ${label.name}`, remove: "removed" }[action];
}

function decisionsCsv() {
  // A blank label removes, so an image that is kept without a label must have no row.
  const rows = [...decisions.values()]
    .filter(({ action, label }) => action === "remove" || label.cell.trim())
    .map(({ path, label }) => [path, label.cell]);
  const quote = (cell) => (/[",;\t\r\n]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell);
  const lines = [["path", "label"], ...rows].map((row) => `${row.map(quote).join(",")}\r\n`);
  return `\ufeff${lines.join("")}`; // the byte order mark tells a spreadsheet that it is UTF-8
}

// Sections, pages and cards

// A card is one image of one case. A case is never divided between two pages.
function layOut(cases) {
  const cards = [];
  const pages = [];
  for (const ofCase of cases) {
    if (!pages.length || pages.at(-1).length + ofCase.images.length > data.perPage) pages.push([]);
    for (const image of ofCase.images.map((place) => data.images[place])) {
      const card = { image, ofCase, index: cards.length, page: pages.length - 1 };
      cards.push(card);
      pages.at(-1).push(card);
    }
  }
  return { cards, pages, index: 0 }; // the index of the selected card
}

const tabs = [...document.querySelectorAll("[data-section]")];
const sections = Object.fromEntries(
  tabs.map(({ dataset }) => [dataset.section, layOut(data.cases[dataset.section])]),
);
let sectionName = Object.keys(sections).find((name) => sections[name].cards.length) ?? "labels";
let drawnPage = null;
const figures = new Map(); // the element of each card on the drawn page

const section = () => sections[sectionName];
const selected = () => section().cards[section().index];

function drawCard(card) {
  const { image, ofCase } = card;
  const figure = copyOf("card");
  const part = (selector) => figure.querySelector(selector);
  Object.assign(part("img"), { src: image.src, alt: image.name });
  part(".label").textContent = image.label.name || "(no label)";
  part(".split").textContent = image.split;
  part(".file").textContent = image.name;
  part(".suggested").textContent = ofCase.suggested.name;
  part("[data-command=accept]").hidden = !ofCase.suggested.cell;
  part("[data-command=keepOnly]").hidden = ofCase.group === null;
  for (const type of ["click", "focusin"]) {
    figure.addEventListener(type, () => select(card.index));
  }
  figures.set(card, figure);
  return figure;
}

function drawCase(ofCase, cards) {
  const box = copyOf("case");
  box.style.setProperty("--images", cards.length);
  box.querySelector(".title").textContent = ofCase.title;
  box.querySelector(".harm").textContent = ofCase.harm;
  box.append(...cards.map(drawCard));
  return box;
}

function drawPage(cards) {
  figures.clear();
  const cases = [...new Set(cards.map((card) => card.ofCase))];
  const cardsOf = (ofCase) => cards.filter((card) => card.ofCase === ofCase);
  byId("cases").replaceChildren(...cases.map((ofCase) => drawCase(ofCase, cardsOf(ofCase))));
  drawnPage = cards;
}

function showTabs() {
  for (const tab of tabs) {
    const name = tab.dataset.section;
    const images = [...new Set(sections[name].cards.map((card) => card.image))];
    const decided = images.filter((image) => decisions.has(image.cell));
    tab.querySelector("span").textContent = `${commas(decided.length)}/${commas(images.length)}`;
    tab.setAttribute("aria-pressed", name === sectionName);
    byId(`intro-${name}`).hidden = name !== sectionName;
  }
}

function showTally() {
  const all = [...decisions.values()];
  const count = (action) => commas(all.filter((change) => change.action === action).length);
  byId("tally").textContent =
    `${count("keep")} kept, ${count("relabel")} relabelled, ${count("remove")} removed`;
  byId("undo").disabled = byId("save").disabled = !steps.length;
}

// Bring the page up to date. Cards are redrawn only when the page changes, to keep the focus.
function show() {
  const { pages } = section();
  const page = selected()?.page ?? 0;
  if (pages[page] !== drawnPage) drawPage(pages[page] ?? []);
  for (const [card, figure] of figures) {
    const decision = decisions.get(card.image.cell);
    figure.dataset.decision = decision?.action ?? "";
    figure.querySelector(".verdict").textContent = decision ? describe(decision) : "";
    figure.setAttribute("aria-current", card === selected());
  }
  byId("pager").hidden = pages.length < 2;
  Object.assign(byId("page"), { value: page + 1, max: pages.length });
  byId("pages").textContent = commas(pages.length);
  byId("previous").disabled = page === 0;
  byId("next").disabled = page === pages.length - 1;
  showTabs();
  showTally();
}

function select(index) {
  section().index = Math.max(0, Math.min(index, section().cards.length - 1));
  show();
}

function moveTo(index) {
  select(index);
  const figure = figures.get(selected());
  figure?.focus({ preventScroll: true });
  figure?.scrollIntoView({ block: "nearest" });
}

function turnTo(page) {
  byId("review").scrollIntoView();
  moveTo(section().pages[page]?.[0].index ?? section().index);
}

function openSection(name) {
  sectionName = name;
  byId("review").scrollIntoView();
  moveTo(section().index);
}

// Select the image that a step decided on, unless a later audit has put another in its place.
function returnTo({ place, changes }) {
  if (sections[place.section]?.cards[place.index]?.image.cell !== changes[0].path) return;
  sectionName = place.section;
  moveTo(place.index);
}

// Choosing a class

function listMatches() {
  const wanted = byId("search").value.trim().toLowerCase();
  // An exact match comes first, and then the names in which the text occurs earliest.
  const rank = (name) => (name === wanted ? -1 : name.indexOf(wanted));
  const matches = data.classes
    .filter(({ name }) => name.toLowerCase().includes(wanted))
    .sort((first, second) => rank(first.name.toLowerCase()) - rank(second.name.toLowerCase()));
  byId("matches").replaceChildren(...matches.slice(0, MAX_MATCHES).map(drawMatch));
  const more = matches.length - MAX_MATCHES;
  byId("more").textContent = more > 0 ? `Type to find any of ${commas(more)} more.` : "";
  byId("no-match").hidden = matches.length > 0;
}

function drawMatch(label) {
  const button = copyOf("match");
  button.textContent = label.name;
  button.addEventListener("click", (event) => {
    byId("chooser").close();
    decide([labelled(selected().image, label)], event);
  });
  return button;
}

function onChooserKey(event) {
  const stops = [byId("search"), ...byId("matches").children];
  const at = stops.indexOf(event.target);
  if (event.isComposing) return;
  if (event.key === "ArrowDown") stops[at + 1]?.focus();
  else if (event.key === "ArrowUp") stops[at - 1]?.focus();
  else if (event.key === "Enter" && at === 0) stops[1]?.click();
  else return;
  event.preventDefault();
}

// Commands, which buttons and keys share

function decide(changes, event) {
  const { image, index } = selected();
  setSteps([...steps, { place: { section: sectionName, index }, changes }]);
  storeSteps();
  const others = changes.length > 1 ? `; copies removed: ${commas(changes.length - 1)}` : "";
  byId("status").textContent = `${image.name}: ${describe(changes[0])}${others}`;
  // `detail` is 0 for a key, which advances the selection. After a click, the page must not move.
  if (event.detail) show();
  else moveTo(nextUndecided(index));
}

// An image may be in several pairs. Skip it once it is decided, to avoid conflicting decisions.
function nextUndecided(index) {
  const later = section().cards.slice(index + 1);
  return later.find((card) => !decisions.has(card.image.cell))?.index ?? index;
}

const cardCommands = {
  keep: ({ image }, event) => decide([kept(image)], event),
  remove: ({ image }, event) => decide([removed(image)], event),
  accept({ image, ofCase }, event) {
    if (ofCase.suggested.cell) decide([labelled(image, ofCase.suggested)], event);
  },
  keepOnly(card, event) {
    const { image, ofCase } = card;
    if (ofCase.group === null) return;
    const earlier = decisions.get(image.cell);
    const own = earlier?.action === "relabel" ? earlier : kept(image);
    const group = section().cards.filter((each) => each.ofCase.group === ofCase.group);
    const copies = group.filter((each) => each !== card);
    decide([own, ...copies.map((copy) => removed(copy.image))], event);
  },
  relabel({ image }) {
    byId("chosen").src = image.src;
    byId("search").value = "";
    listMatches();
    byId("chooser").showModal();
  },
  enlarge({ image }) {
    Object.assign(byId("large"), { src: image.src, alt: image.name });
    byId("viewer").showModal();
  },
  previousImage: ({ index }) => moveTo(index - 1),
  nextImage: ({ index }) => moveTo(index + 1),
  previousPage: ({ page }) => turnTo(page - 1),
  nextPage: ({ page }) => turnTo(page + 1),
};

const pageCommands = {
  undo() {
    const step = steps.at(-1);
    if (!step) return;
    setSteps(steps.slice(0, -1));
    storeSteps();
    show();
    returnTo(step);
    byId("status").textContent = `Undone: ${describe(step.changes[0])}`;
  },
  save() {
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob([decisionsCsv()], { type: "text/csv" }));
    link.download = "decisions.csv";
    link.click();
    onlyInMemory = false;
    byId("status").textContent = "Now apply decisions.csv with the command above.";
  },
};

const KEYS = {
  k: "keep",
  a: "accept",
  o: "keepOnly",
  l: "relabel",
  r: "remove",
  delete: "remove",
  e: "enlarge",
  u: "undo",
  arrowleft: "previousImage",
  arrowright: "nextImage",
  p: "previousPage",
  n: "nextPage",
};

function run(command, event) {
  if (command in pageCommands) pageCommands[command]();
  else if (selected()) cardCommands[command](selected(), event);
}

function commandOf(event) {
  const key = event.key.toLowerCase();
  if (event.altKey) return undefined;
  if (event.ctrlKey || event.metaKey) return key === "z" && !event.shiftKey ? "undo" : undefined;
  if (event.repeat && !key.startsWith("arrow")) return undefined; // a held key decides only once
  return KEYS[key];
}

function onKey(event) {
  if (byId("chooser").open || event.target.matches("input")) return;
  const command = commandOf(event);
  if (!command) return;
  event.preventDefault();
  const wasEnlarged = byId("viewer").open;
  byId("viewer").close();
  if (!(wasEnlarged && command === "enlarge")) run(command, event);
}

function onClick(event) {
  const { command, section: name } = event.target.closest("button")?.dataset ?? {};
  if (command) run(command, event);
  if (name) openSection(name);
}

// Start

document.addEventListener("click", onClick);
document.addEventListener("keydown", onKey);
byId("search").addEventListener("input", listMatches);
byId("chooser").addEventListener("keydown", onChooserKey);
byId("cancel").addEventListener("click", () => byId("chooser").close());
byId("viewer").addEventListener("click", () => byId("viewer").close());
byId("page").addEventListener("change", (event) => turnTo(event.target.valueAsNumber - 1));
window.addEventListener("storage", (event) => {
  if (event.key !== STORAGE_KEY) return;
  loadSteps(); // another tab has changed the steps, and this one must not overwrite them
  show();
});
window.addEventListener("beforeunload", (event) => {
  if (onlyInMemory && steps.length) event.preventDefault();
});

loadSteps();
show();
if (steps.length) returnTo(steps.at(-1));
