"use strict";

const ROWS_AT_A_TIME = 200;
const byId = (id) => document.getElementById(id);
const viewer = OpenSeadragon({
  id: "slide",
  drawer: "canvas",
  showNavigationControl: false,
  showNavigator: true,
  navigatorAutoFade: false,
  navigatorSizeRatio: 0.14,
  maxZoomPixelRatio: 3,
  animationTime: 0.4,
});
const state = { rows: [], matching: [], id: null, slide: null, overlay: null, marked: null };

// Names come from users, so they are only ever set as text.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const address = (path, id) => `${path}?slide=${encodeURIComponent(id)}`;

function showMoreRows() {
  const shown = byId("list").childElementCount;
  for (const [id, prediction, label, wrong, unlike] of state.matching.slice(shown, shown + ROWS_AT_A_TIME)) {
    const remarks = [wrong && "wrong", prediction, label && `label: ${label}`, unlike && "unlike training"];
    const row = element(
      "button",
      { className: wrong ? "wrong" : "", value: id, ariaCurrent: String(id === state.id), onclick: () => open(id) },
      element("b", {}, id),
      element("span", {}, remarks.filter(Boolean).join(" · ") || "not predicted"),
    );
    byId("list").append(row);
  }
}

function filterRows() {
  const wanted = byId("filter").value.toLowerCase();
  state.matching = state.rows.filter((row) => row.slice(0, 3).join(" ").toLowerCase().includes(wanted));
  const wrong = state.matching.filter((row) => row[3]).length;
  byId("count").textContent = `${state.matching.length.toLocaleString("en")} slides` + (wrong ? `, ${wrong} wrong` : "");
  byId("list").replaceChildren();
  showMoreRows();
}

async function open(id) {
  Object.assign(state, { id, slide: null, overlay: null, marked: null });
  history.replaceState(null, "", address("", id));
  for (const row of byId("list").children) row.ariaCurrent = String(row.value === id);
  viewer.close();
  show(id, { summary: "Loading…", layers: [], top: [] });
  const response = await fetch(address("slide", id));
  const slide = response.ok ? await response.json() : { summary: await response.text(), layers: [], top: [] };
  if (state.id !== id) return;
  show(id, slide);
  if (!response.ok) return;
  state.slide = slide;
  const maxLevel = Math.max(0, Math.ceil(Math.log2(Math.max(slide.width, slide.height) / slide.tilePx)));
  viewer.open({
    width: slide.width,
    height: slide.height,
    tileSize: slide.tilePx,
    minLevel: 0,
    maxLevel,
    getTileUrl: (level, column, row) => address(`tile/${maxLevel - level}/${column}/${row}`, id),
  });
  if (slide.layers.length) loadOverlay();
}

function show(id, slide) {
  byId("name").textContent = id;
  byId("summary").textContent = slide.summary;
  byId("controls").hidden = byId("hint").hidden = !slide.layers.length;
  if (slide.layers.length) {
    const chosen = Math.max(0, byId("layer").selectedIndex);
    byId("layer").replaceChildren(...slide.layers.map((layer) => element("option", {}, layer.name)));
    byId("layer").selectedIndex = chosen;
  }
  const patches = slide.top.map((corner, rank) =>
    element(
      "button",
      { onclick: () => jumpTo(corner) },
      element("img", { src: address(`patch/${rank}`, id), alt: `Patch ${rank + 1}` }),
    ),
  );
  byId("top").replaceChildren(...patches);
  draw();
}

function loadOverlay() {
  const index = byId("layer").selectedIndex;
  state.overlay = element("img", { src: address(`overlay/${index}`, state.id), onload: draw });
  byId("legend").className = index ? "evidence" : "attention";
  byId("low").textContent = state.slide.layers[index].low;
  byId("high").textContent = state.slide.layers[index].high;
}

function jumpTo([x, y]) {
  const side = state.slide.patchPx;
  state.marked = [x, y, side, side];
  viewer.viewport.fitBounds(viewer.viewport.imageToViewportRectangle(x - side, y - side, 3 * side, 3 * side));
}

function onScreen([x, y, width, height]) {
  const [start, end] = [[x, y], [x + width, y + height]].map((point) =>
    viewer.viewport.imageToViewerElementCoordinates(new OpenSeadragon.Point(...point)),
  );
  return [start.x, start.y, end.x - start.x, end.y - start.y];
}

function draw() {
  const canvas = byId("map");
  [canvas.width, canvas.height] = [canvas.clientWidth, canvas.clientHeight]; // which also clears it
  const ready = state.slide && viewer.world.getItemCount();
  byId("scale").hidden = !(ready && state.slide.mpp);
  if (!ready) return;
  const context = canvas.getContext("2d");
  if (state.overlay?.naturalWidth) {
    context.imageSmoothingEnabled = false;
    context.globalAlpha = byId("opacity").valueAsNumber;
    context.drawImage(state.overlay, ...onScreen(state.slide.mapBox));
  }
  Object.assign(context, { globalAlpha: 1, lineWidth: 3 });
  if (state.marked) context.strokeRect(...onScreen(state.marked));
  if (state.slide.mpp) drawScale(state.slide.mpp / onScreen([0, 0, 1, 1])[2]);
}

function drawScale(micronsPerPixel) {
  const longest = 200 * micronsPerPixel;
  const power = 10 ** Math.floor(Math.log10(longest));
  const microns = [5, 2, 1].map((step) => step * power).find((length) => length <= longest);
  byId("scale").style.width = `${microns / micronsPerPixel}px`;
  byId("scale").textContent = microns >= 1000 ? `${microns / 1000} mm` : `${microns} µm`;
}

for (const event of ["open", "update-viewport", "animation-finish"]) viewer.addHandler(event, draw);
byId("opacity").oninput = draw;
byId("layer").onchange = loadOverlay;
byId("filter").oninput = filterRows;
byId("in").onclick = () => viewer.viewport.zoomBy(2).applyConstraints();
byId("out").onclick = () => viewer.viewport.zoomBy(0.5).applyConstraints();
byId("home").onclick = () => viewer.viewport.goHome();
byId("list").onscroll = ({ target }) => {
  if (target.scrollTop + 3 * target.clientHeight > target.scrollHeight) showMoreRows();
};

fetch("slides")
  .then((response) => response.json())
  .then((rows) => {
    state.rows = rows;
    filterRows();
    open(new URLSearchParams(location.search).get("slide") ?? rows[0][0]);
  });
