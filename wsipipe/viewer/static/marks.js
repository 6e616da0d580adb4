// Marks and notes. Each edit is a draft in the browser's storage until the server has it, so none is lost with a tab or a
// connection. A draft replaces only marks that its author saw.
"use strict";

const DRAFT_PREFIX = `wsipipe-${settings.study}-`;
const [TYPING_PAUSE_MS, RETRY_MS] = [500, 3000];
// `editing` is the id of the mark in the form.
const review = { saved: [], bySlide: new Map(), slide: null, editing: null, timer: null, queue: Promise.resolve() };
const opinionButtons = [...byId("opinions").children];

function drafts() {
  const keys = Object.keys(localStorage).filter((key) => key.startsWith(DRAFT_PREFIX));
  return keys.map((key) => JSON.parse(localStorage.getItem(key))).filter(Boolean);
}

const marksOf = (id) => review.bySlide.get(id) ?? [];
const opinionsOf = (id) => [...new Set(marksOf(id).filter((mark) => mark.isOwn).map((mark) => mark.opinion || "noted"))];

// The saved marks, as they will be once the drafts are saved too
function gatherMarks() {
  const waiting = drafts();
  const hidden = new Set(waiting.flatMap((draft) => [draft.id, ...draft.replaces]));
  const unsaved = waiting.filter((draft) => draft.opinion || draft.note).map((draft) => ({ ...draft, slide: draft.slide_id, isOwn: true }));
  review.bySlide = Map.groupBy([...review.saved.filter((mark) => !hidden.has(mark.id)), ...unsaved], (mark) => mark.slide);
  showOtherMarks();
  document.dispatchEvent(new Event("marks"));
}

function showOtherMarks() {
  const lines = marksOf(review.slide).map((mark) => {
    if (mark.id === review.editing) return mark.context ? element("div", { className: "alarm" }, `This was ${mark.context}.`) : "";
    const text = [mark.opinion, mark.note, mark.context && `(${mark.context})`].filter(Boolean).join(" · ");
    const edit = mark.isOwn ? element("button", { onclick: () => editMark(review.slide, mark) }, "Edit") : "";
    return element("div", {}, `Also: ${text} `, edit);
  });
  byId("others").replaceChildren(...lines);
}

function editMark(slide, mark = marksOf(slide).findLast((one) => one.isOwn)) {
  Object.assign(review, { slide, editing: mark?.id ?? null });
  for (const button of opinionButtons) button.ariaPressed = String(button.value === mark?.opinion);
  byId("note").value = mark?.note ?? "";
  byId("saved").textContent = drafts().length ? "Not saved" : "";
  showOtherMarks();
}

function keepDraft(delayMs) {
  const id = [...crypto.getRandomValues(new Uint8Array(16))].map((byte) => byte.toString(16).padStart(2, "0")).join("");
  const earlier = JSON.parse(localStorage.getItem(DRAFT_PREFIX + review.editing));
  // A draft that was never sent needs no replacing.
  const replaces = [...(earlier?.replaces ?? []), ...(review.editing && (!earlier || earlier.wasSent) ? [review.editing] : [])];
  const opinion = opinionButtons.find((button) => button.ariaPressed === "true")?.value ?? "";
  const note = byId("note").value.toWellFormed();
  localStorage.setItem(DRAFT_PREFIX + id, JSON.stringify({ id, slide_id: review.slide, opinion, note, replaces }));
  localStorage.removeItem(DRAFT_PREFIX + review.editing);
  review.editing = id;
  byId("saved").textContent = "Saving…";
  gatherMarks();
  syncMarksIn(delayMs);
}

async function sendDrafts() {
  for (const key of drafts().map((draft) => DRAFT_PREFIX + draft.id)) {
    const body = localStorage.getItem(key);
    if (!body) continue; // edited, or sent by another tab, meanwhile
    localStorage.setItem(key, JSON.stringify({ ...JSON.parse(body), wasSent: true }));
    try {
      review.saved = await askFor("marks", { method: "PUT", body, headers: { "Content-Type": "application/json" } });
    } catch (error) {
      if (error.status !== 404) throw error; // or else its slide has been removed
    }
    localStorage.removeItem(key);
  }
}

async function exchangeMarks() {
  try {
    await sendDrafts();
    review.saved = await askFor("marks");
    if (byId("saved").textContent && !drafts().length) byId("saved").textContent = "Saved";
    if (review.hasFailed) document.dispatchEvent(new Event("reconnected"));
    review.hasFailed = false;
  } catch (error) {
    review.hasFailed = true;
    if (drafts().length) byId("saved").textContent = "Not saved";
    notify(error.message + (drafts().length ? " Your marks wait in this browser, and are saved when it is back." : ""));
    syncMarksIn(RETRY_MS);
  }
  gatherMarks();
}

// One exchange at a time, or a replaced draft could arrive after its replacement. Other tabs send the same drafts.
function syncMarks() {
  const exchange = navigator.locks ? () => navigator.locks.request(DRAFT_PREFIX, exchangeMarks) : exchangeMarks;
  return (review.queue = review.queue.then(exchange));
}

function syncMarksIn(delayMs) {
  clearTimeout(review.timer);
  review.timer = setTimeout(syncMarks, delayMs);
}

for (const button of opinionButtons) {
  button.onclick = () => {
    const wasPressed = button.ariaPressed === "true";
    for (const other of opinionButtons) other.ariaPressed = String(other === button && !wasPressed);
    keepDraft(0);
  };
}
byId("note").oninput = () => keepDraft(TYPING_PAUSE_MS);
byId("sheet").onclick = async (event) => {
  event.preventDefault();
  await syncMarks();
  if (!review.hasFailed) element("a", { href: "marks.csv", download: "" }).click();
};
addEventListener("focus", () => syncMarksIn(0));
addEventListener("beforeunload", (event) => drafts().length && event.preventDefault());
