// The slide, with its map, the marked patch and the scale bar. Boxes are [x, y, width, height] in the slide's pixels.
"use strict";

const viewer = OpenSeadragon({
  id: "slide",
  drawer: "canvas",
  showNavigationControl: false,
  showNavigator: true,
  navigatorId: "navigator",
  navigatorAutoFade: false,
  maxZoomPixelRatio: 3,
  animationTime: 0.4,
  gestureSettingsMouse: { clickToZoom: false, dblClickToZoom: true },
});
// `wanted` is the box that the view should hold until the user moves it, or "home".
const stage = { slide: null, overlay: null, overlayBox: null, marked: null, wanted: null };

function clearStage() {
  Object.assign(stage, { slide: null, overlay: null, marked: null });
  viewer.close();
  draw();
}

function showSlide(id, slide, box) {
  Object.assign(stage, { slide, marked: box, wanted: box ?? "home" });
  const maxLevel = Math.max(0, Math.ceil(Math.log2(Math.max(slide.width, slide.height) / slide.tilePx)));
  viewer.open({
    width: slide.width,
    height: slide.height,
    tileSize: slide.tilePx,
    minLevel: 0,
    maxLevel,
    getTileUrl: (level, column, row) => address(`tile/${maxLevel - level}/${column}/${row}`, id),
  });
}

function showOverlay(path, box) {
  stage.overlay = element("img", { src: path, onload: draw, onerror: () => explainFailure(path) });
  stage.overlayBox = box;
}

const isShown = () => Boolean(stage.slide && viewer.world.getItemCount());

function moveTo(wanted, immediately = false) {
  stage.wanted = wanted;
  if (!isShown() || !wanted) return;
  if (wanted === "home") return void viewer.viewport.goHome(immediately);
  const [x, y, side] = wanted;
  viewer.viewport.fitBounds(viewer.viewport.imageToViewportRectangle(x - side, y - side, 3 * side, 3 * side), immediately);
}

// From the slide's pixels to the stage's. OpenSeadragon's own conversion turns with the slide, but does not flip.
function slideToStage() {
  const far = 10_000;
  const [origin, across, down] = [[0, 0], [far, 0], [0, far]].map((point) => {
    const { x, y } = viewer.viewport.imageToViewerElementCoordinates(new OpenSeadragon.Point(...point));
    return { x: viewer.viewport.getFlip() ? viewer.viewport.getContainerSize().x - x : x, y };
  });
  const step = (end) => [(end.x - origin.x) / far, (end.y - origin.y) / far];
  return new DOMMatrix([...step(across), ...step(down), origin.x, origin.y]);
}

const magnification = (matrix) => Math.hypot(matrix.a, matrix.b);

// A round length of at most 200 of the stage's pixels. Without a resolution it counts the slide's pixels.
function scaleBar() {
  const unitsPerPixel = (stage.slide.mpp ?? 1) / magnification(slideToStage());
  const longest = Math.min(200, byId("stage").clientWidth / 3) * unitsPerPixel;
  const power = 10 ** Math.floor(Math.log10(longest));
  const units = [5, 2, 1].map((step) => step * power).find((length) => length <= longest);
  const text = !stage.slide.mpp ? `${units} px` : units >= 1000 ? `${units / 1000} mm` : `${units} µm`;
  return { width: units / unitsPerPixel, text };
}

function draw() {
  const canvas = byId("map");
  const density = devicePixelRatio;
  [canvas.width, canvas.height] = [canvas.clientWidth * density, canvas.clientHeight * density]; // which also clears it
  byId("scale").hidden = byId("zoom").hidden = !isShown();
  byId("corner").style.visibility = isShown() ? "" : "hidden";
  if (!isShown()) return;
  const [context, matrix] = [canvas.getContext("2d"), slideToStage()];
  context.setTransform(new DOMMatrix().scale(density).multiply(matrix));
  if (stage.overlay?.naturalWidth) {
    Object.assign(context, { imageSmoothingEnabled: false, globalAlpha: byId("opacity").valueAsNumber });
    context.drawImage(stage.overlay, ...stage.overlayBox);
  }
  Object.assign(context, { globalAlpha: 1, lineWidth: 3 / magnification(matrix) });
  if (stage.marked) context.strokeRect(...stage.marked);
  const { width, text } = scaleBar();
  byId("scale").style.width = `${width}px`;
  byId("scale").textContent = text;
}

function onSlideClick(handle) {
  let waiting;
  viewer.addHandler("canvas-click", ({ quick, originalEvent }) => {
    if (!quick || !isShown()) return;
    const { left, top } = byId("stage").getBoundingClientRect();
    const onStage = new DOMPoint(originalEvent.clientX - left, originalEvent.clientY - top);
    const { x, y } = slideToStage().inverse().transformPoint(onStage);
    clearTimeout(waiting);
    waiting = setTimeout(handle, 250, Math.floor(x), Math.floor(y)); // it may be half of a double click
  });
  viewer.addHandler("canvas-double-click", () => setTimeout(() => clearTimeout(waiting)));
}

// The stage changes size as the lines around it fill, which would crop a view that was fitted before.
for (const event of ["open", "after-resize"]) viewer.addHandler(event, () => requestAnimationFrame(() => moveTo(stage.wanted, true)));
for (const event of ["open", "update-viewport", "animation-finish"]) viewer.addHandler(event, draw);
for (const event of ["canvas-drag", "canvas-scroll", "canvas-pinch", "canvas-key", "canvas-double-click", "navigator-click", "navigator-drag", "navigator-scroll"]) {
  viewer.addHandler(event, () => (stage.wanted = null));
}
viewer.addHandler("tile-load-failed", ({ tile }) => explainFailure(tile.getUrl()));

function zoomBy(factor) {
  stage.wanted = null;
  viewer.viewport.zoomBy(factor).applyConstraints();
}

byId("opacity").oninput = draw;
byId("in").onclick = () => zoomBy(2);
byId("out").onclick = () => zoomBy(0.5);
byId("home").onclick = () => moveTo("home");
