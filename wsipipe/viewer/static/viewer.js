// Opens slides, and fills in what lies around the stage: the header, the layers, and the row of patches.
"use strict";

const NOTHING = { layers: [], top: [], details: [] };
// `turn` counts requests for a slide or for alike patches, so that a late answer is dropped.
const state = { id: null, slide: NOTHING, layerName: null, onlyPattern: null, turn: 0 };
const chosenLayer = () => state.slide.layers[byId("layer").selectedIndex];

function visit(id, box = null) {
  const target = address("", id) + (box ? `&patch=${box.slice(0, 3)}` : "");
  if (target !== location.search) history.pushState(null, "", target);
  byId("slides").classList.remove("open");
  openFromAddress();
}

function openFromAddress() {
  const query = new URLSearchParams(location.search);
  const [x, y, side] = (query.get("patch") ?? "").split(",").map(Number);
  openSlide(query.get("slide") ?? list.rows.keys().next().value, side > 0 && isFinite(x + y) ? [x, y, side, side] : null);
}

async function openSlide(id, box) {
  const turn = ++state.turn;
  Object.assign(state, { id, slide: NOTHING });
  notify("");
  selectRow(id);
  editMark(id);
  clearStage();
  showAround("Loading…");
  try {
    const slide = await askFor(address("slide", id));
    if (turn !== state.turn) return;
    state.slide = slide;
    updateRow(toRow(slide.row));
    showAround(slide.problem);
    if (slide.width) showSlide(id, slide, box);
    showLayer();
  } catch (error) {
    if (turn !== state.turn) return;
    showAround();
    notify(error.message);
  }
  syncMarksIn(0);
}

function showAround(remark) {
  const { id, slide } = state;
  const row = list.rows.get(id);
  byId("name").textContent = id;
  byId("summary").replaceChildren(
    row ? `${wordsOf(row).join(" · ")} ` : "",
    element("span", { className: "alarm" }, row ? alarmsOf(row).join(" · ") : ""),
    element("div", { className: "muted small" }, [...slide.details, remark].filter(Boolean).join(" · ")),
  );
  byId("review").hidden = !row;
  byId("controls").hidden = !slide.layers.length;
  byId("layer").replaceChildren(...slide.layers.map(({ name }) => element("option", { selected: name === state.layerName }, name)));
  showTopPatches();
}

function patchButton(path, alt, onclick, ...lines) {
  const image = element("img", { src: path, alt, onerror: () => explainFailure(path) });
  return element("button", { onclick, title: lines.join("\n") }, image, ...lines.map((line) => element("span", {}, line)));
}

function goToPatch(box) {
  stage.marked = box;
  moveTo(box);
}

function showTopPatches() {
  const { id, slide } = state;
  const hints = [slide.top.length && "Most attended patches: click one to go there.", slide.width && "Click the tissue to see the most alike patches of other slides."];
  byId("hint").textContent = hints.filter(Boolean).join(" ");
  byId("top").replaceChildren(...slide.top.map((box, rank) => patchButton(address(`patch/${rank}`, id), `Patch ${rank + 1}`, () => goToPatch(box))));
}

async function showAlike(x, y) {
  if (!isShown()) return;
  const turn = ++state.turn;
  byId("hint").textContent = "Looking for alike patches…";
  const found = await askFor(address(`alike/${x}/${y}`, state.id)).catch((error) => notify(error.message));
  if (turn !== state.turn) return;
  stage.marked = found?.patch.box;
  draw();
  if (!found) return showTopPatches();
  const picture = (patch) => address(`row/${patch.row}`, patch.slide);
  const matches = found.matches.map((match) => {
    const remark = [match.likeness.toFixed(2), list.rows.get(match.slide)?.label].filter(Boolean).join(" · ");
    return patchButton(picture(match), `Alike patch in ${match.slide}`, () => visit(match.slide, match.box), match.slide, remark);
  });
  byId("hint").textContent = byId("hint").title = `The most alike of ${found.among}, by cosine. ${found.pattern}`;
  byId("top").replaceChildren(patchButton(picture(found.patch), "This patch", () => goToPatch(found.patch.box), "This patch"), ...matches);
}

function patternButton({ number, colour, title }) {
  const onclick = () => {
    state.onlyPattern = state.onlyPattern === number ? null : number;
    showLayer();
  };
  const ariaPressed = String(number === state.onlyPattern);
  return element("button", { title: `Pattern ${number}: ${title}. Click to show it alone.`, style: `border-left-color: ${colour}`, ariaPressed, onclick }, String(number));
}

function showLayer() {
  const layer = chosenLayer();
  if (!layer) return;
  state.layerName = layer.name;
  byId("patterns").hidden = !(byId("ramp").hidden = layer.kind === "patterns");
  let path = address(`overlay/${byId("layer").selectedIndex}`, state.id);
  if (layer.kind === "patterns") {
    if (!layer.patterns.some(({ number }) => number === state.onlyPattern)) state.onlyPattern = null;
    if (state.onlyPattern !== null) path += `&only=${state.onlyPattern}`;
    byId("patterns").replaceChildren(...layer.patterns.map(patternButton));
  } else {
    byId("ramp").firstChild.style.background = `linear-gradient(to right, ${rampColours(layer)})`;
    [byId("low").textContent, byId("high").textContent] = layer.ends;
  }
  showOverlay(path, layer.box);
}

async function start() {
  try {
    const [rows] = await Promise.all([askFor("slides"), syncMarks()]);
    list.rows = new Map(rows.map((row) => [row[0], toRow(row)]));
  } catch (error) {
    return notify(error.message);
  }
  filterRows();
  // The token is in a cookie now, and must not be copied with the address.
  const query = new URLSearchParams(location.search);
  query.delete("token");
  history.replaceState(null, "", query.has("slide") ? `?${query}` : address("", list.rows.keys().next().value));
  openFromAddress();
}

list.onChoice = visit;
onSlideClick(showAlike);
byId("layer").onchange = showLayer;
byId("save").onclick = () => {
  const caption = [state.id, settings.model && `model ${settings.model}`, ...wordsOf(list.rows.get(state.id))].filter(Boolean);
  saveView(state.id, caption.join(" · "), chosenLayer(), state.onlyPattern);
};
addEventListener("popstate", openFromAddress);
// Tiles that failed are not asked for again, and the slide may not have opened at all.
viewer.addHandler("tile-load-failed", () => syncMarksIn(0));
document.addEventListener("reconnected", () => (list.rows.size ? openFromAddress() : start()));
start();
