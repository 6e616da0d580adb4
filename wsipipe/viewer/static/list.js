// The list of slides, and its filter.
"use strict";

const ROWS_AT_A_TIME = 200;
const list = { rows: new Map(), matching: [], current: null, onChoice: null };

const toRow = ([id, prediction, label, wrong, unlike]) => ({ id, prediction, label, wrong, unlike });
const alarmsOf = (row) => [row.wrong && "wrong", row.unlike && "unlike training"].filter(Boolean);
const wordsOf = (row) => [row.prediction || (settings.model && "not predicted"), row.label && `label: ${row.label}`].filter(Boolean);

function fillRow(button) {
  const row = list.rows.get(button.value);
  Object.assign(button, { className: row.wrong ? "wrong" : "", ariaCurrent: String(row.id === list.current) });
  const text = [...alarmsOf(row), ...wordsOf(row)].join(" · ");
  button.dataset.opinions = opinionsOf(row.id).join(", ");
  button.replaceChildren(element("b", {}, row.id), element("span", {}, text), element("i", {}, button.dataset.opinions));
  return button;
}

function showRows(count) {
  const shown = byId("list").childElementCount;
  for (const id of list.matching.slice(shown, Math.max(shown, count))) {
    byId("list").append(fillRow(element("button", { value: id, onclick: () => list.onChoice(id) })));
  }
}

// Every word must be in the slide's name or classes, or be the start of a remark. So "agreed" is not "disagreed".
function isMatch(row, words) {
  const text = `${row.id} ${row.prediction} ${row.label}`.toLowerCase();
  const opinions = opinionsOf(row.id);
  const remarks = [...alarmsOf(row), ...opinions, opinions.length ? "marked" : "unmarked"].flatMap((remark) => remark.split(" "));
  return words.every((word) => text.includes(word) || (word.length > 2 && remarks.some((remark) => remark.startsWith(word))));
}

function countRows() {
  const wrong = list.matching.filter((id) => list.rows.get(id).wrong).length;
  const slides = `${list.matching.length.toLocaleString("en")} slide${list.matching.length === 1 ? "" : "s"}`;
  byId("count").textContent = slides + (wrong ? `, ${wrong.toLocaleString("en")} wrong` : "");
}

function filterRows() {
  const words = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  list.matching = [...list.rows.values()].filter((row) => isMatch(row, words)).map((row) => row.id);
  countRows();
  byId("list").replaceChildren();
  showRows(ROWS_AT_A_TIME);
}

const buttonOf = (id) => byId("list").children[list.matching.indexOf(id)];

function selectRow(id) {
  buttonOf(list.current)?.setAttribute("aria-current", "false");
  list.current = id;
  if (list.rows.has(id) && !list.matching.includes(id)) {
    byId("filter").value = "";
    filterRows();
  }
  showRows(list.matching.indexOf(id) + ROWS_AT_A_TIME / 4);
  buttonOf(id)?.setAttribute("aria-current", "true");
  buttonOf(id)?.scrollIntoView({ block: "nearest" });
}

// A slide that was scored only on opening keeps its place, so that the list does not move under the reader.
function updateRow(row) {
  list.rows.set(row.id, row);
  if (buttonOf(row.id)) fillRow(buttonOf(row.id));
  countRows();
}

document.addEventListener("marks", () => {
  for (const button of byId("list").children) {
    if (button.dataset.opinions !== opinionsOf(button.value).join(", ")) fillRow(button);
  }
});
byId("filter").oninput = filterRows;
byId("list").onscroll = ({ target }) => {
  if (target.scrollTop + 3 * target.clientHeight > target.scrollHeight) showRows(target.childElementCount + ROWS_AT_A_TIME);
};
byId("menu").onclick = () => {
  byId("slides").classList.add("open");
  selectRow(list.current);
};
byId("close").onclick = () => byId("slides").classList.remove("open");
