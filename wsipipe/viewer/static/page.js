// What the viewer's scripts share: making elements, and talking to the server.
"use strict";

const LOST = "The connection to the viewer is lost. Check that wsipipe view is still running, and any SSH tunnel to it.";
const byId = (id) => document.getElementById(id);
const settings = JSON.parse(byId("slides").dataset.settings);
const address = (path, id) => `${path}?slide=${encodeURIComponent(id)}`;

// Names and notes come from users, so they are only ever set as text.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function notify(text) {
  Object.assign(byId("notice"), { textContent: text, hidden: !text });
}

// Throws an error whose message is for the reader. Its status is 0 if the server did not answer.
async function ask(path, options) {
  const response = await fetch(path, options).catch(() => null);
  if (response?.ok) return response;
  throw Object.assign(new Error(response ? await response.text() : LOST), { status: response?.status ?? 0 });
}

const askFor = async (path, options) => (await ask(path, options)).json();

// An image says only that it failed, so ask again for the reason.
const explainFailure = (path) => ask(path).catch((error) => notify(error.message));
