// Saves the view as a PNG, with its scale bar, and a caption and legend below.
"use strict";

const LINE_PX = 22;

// The colours of a layer, with the text that follows each run of them
function legendRuns(layer, onlyPattern) {
  if (layer.kind !== "patterns") return [[[], layer.ends[0]], [rampColours(layer), layer.ends[1]]];
  const shown = layer.patterns.filter(({ number }) => onlyPattern === null || number === onlyPattern);
  return shown.map(({ number, colour }) => [[colour, colour], String(number)]);
}

const rampColours = (layer) => settings.palettes[layer.kind].map((colour) => `rgb(${colour.join(" ")})`);

function paintScaleBar(context, bottom) {
  const { width, text } = scaleBar();
  context.fillStyle = "#fff";
  context.fillRect(6, bottom - 38, Math.max(width, context.measureText(text).width) + 12, 32);
  context.fillStyle = "#1c2430";
  context.fillRect(12, bottom - 16, width, 4);
  context.fillText(text, 12, bottom - 21);
}

function paintLegend(context, runs, width, top) {
  let [x, y] = [8, top];
  for (const [colours, text] of runs) {
    const length = 6 * colours.length + context.measureText(text).width + 14;
    if (x + length > width) [x, y] = [8, y + LINE_PX];
    colours.forEach((colour, index) => {
      context.fillStyle = colour;
      context.fillRect(x + 6 * index, y + 4, 6, 12);
    });
    context.fillStyle = "#1c2430";
    context.fillText(text, x + 6 * colours.length + 4, y + 15);
    x += length;
  }
  return y + LINE_PX;
}

function saveView(name, caption, layer, onlyPattern) {
  const { clientWidth: width, clientHeight: height } = byId("stage");
  const density = devicePixelRatio;
  const sheet = element("canvas", { width: width * density, height: (height + 8 * LINE_PX) * density });
  const context = sheet.getContext("2d");
  context.scale(density, density);
  Object.assign(context, { fillStyle: "#fff", font: "13px sans-serif" });
  context.fillRect(0, 0, sheet.width, sheet.height);
  for (const part of [viewer.drawer.canvas, byId("map")]) context.drawImage(part, 0, 0, width, height);
  paintScaleBar(context, height);
  context.fillText(caption, 8, height + 17, width - 16);
  const runs = layer && byId("opacity").valueAsNumber ? [[[], `${layer.name}:`], ...legendRuns(layer, onlyPattern)] : [];
  const bottom = runs.length ? paintLegend(context, runs, width, height + LINE_PX) : height + LINE_PX;

  const picture = element("canvas", { width: sheet.width, height: (bottom + 4) * density });
  picture.getContext("2d").drawImage(sheet, 0, 0);
  picture.toBlob((file) => {
    const link = element("a", { href: URL.createObjectURL(file), download: `${name}.png` });
    link.click();
    setTimeout(URL.revokeObjectURL, 60_000, link.href);
  });
}
