// Starts the page, and joins its parts around the open conversation. The address holds that
// conversation's id, so Reload, Back and bookmarks work.

import { focusComposer, showBusy, startComposer } from "./composer.js";
import {
  Conversation,
  conversationEvents,
  deleteAllConversations,
  deleteConversation,
  hasUnsaved,
  openConversation,
} from "./conversations.js";
import { page } from "./dom.js";
import { download } from "./export.js";
import { showProblem } from "./notices.js";
import { ask } from "./reply.js";
import { forgetSettings, startSettings } from "./settings.js";
import { showConversations, startSidebar } from "./sidebar.js";
import { pickModel, refreshStatus, statusEvents, watchStatus } from "./status.js";
import { Transcript } from "./transcript.js";

const transcript = new Transcript(send);
let current = new Conversation();
let opening = null; // while one is being read from storage
let address = ""; // the hash as last seen here, which Back changes before its event comes

function show(conversation) {
  current = conversation;
  transcript.open(current);
  showControls();
  showConversations(current.id);
}

function showControls() {
  showBusy(Boolean(current.running));
  page.download.hidden = !current.turns.length;
  // A conversation gets its address with its first turn, and a new one if it had to be copied.
  const hash = current.turns.length ? `#${current.id}` : "";
  if (opening || hash === address) return;
  address = hash;
  history.replaceState(null, "", hash || location.pathname);
}

async function openFromAddress() {
  address = location.hash;
  const id = address.slice(1);
  const attempt = (opening = id && openConversation(id).catch(() => null));
  const found = await attempt;
  if (attempt !== opening) return;
  opening = null;
  showProblem(id && !found ? "That conversation is not in this browser's storage." : "");
  const model = found && found.turns.at(-1)?.reply.model;
  if (model) pickModel(model);
  show(found || new Conversation());
  focusComposer();
}

function startNew() {
  if (current.turns.length) history.pushState(null, "", location.pathname);
  opening = null;
  showProblem("");
  show(new Conversation());
  focusComposer();
}

// Shows what another tab wrote. What is unsaved here stays, and its save will keep both versions.
async function catchUp() {
  const [shown, revision] = [current, current.revision];
  showConversations(shown.id);
  if (!shown.turns.length) return;
  const stored = await openConversation(shown.id).catch(() => shown);
  if (shown !== current || shown.isHeld || shown.revision !== revision) return;
  if (stored?.revision !== revision) show(stored ?? new Conversation());
}

// Resolves to false if the question should be given back to the user.
async function send(index, question) {
  const conversation = current;
  if (conversation.running) return false;
  showProblem("");
  focusComposer();
  const { isKept, error } = await ask(conversation, index, question, () => {
    if (conversation !== current) return;
    transcript.update();
    showControls();
  });
  if (error) {
    showProblem(error.message);
    refreshStatus(); // so that even a short outage is seen, and its end clears the message
  }
  return isKept || conversation.isDeleted;
}

function reportFailedDeletion() {
  showProblem("The browser's storage refused the deletion. Clear this site's data in the browser.");
}

startSettings();
startComposer({
  async send(question) {
    if (opening) await opening;
    return send(current.turns.length, question);
  },
  stop: () => current.running?.abort(),
});
startSidebar({
  startNew,
  remove(id) {
    if (id === current.id) show(new Conversation());
    deleteConversation(id).catch(reportFailedDeletion);
  },
});
page.download.addEventListener("click", () => download(`treadle-${current.id}.json`, current));
page.forget.addEventListener("click", () => {
  if (!confirm("Delete every conversation and setting that this browser keeps?")) return;
  forgetSettings();
  deleteAllConversations().catch(reportFailedDeletion);
  page.settings.close();
  show(new Conversation());
});
conversationEvents.addEventListener("changed", () => {
  transcript.update();
  showControls();
  showConversations(current.id);
});
conversationEvents.addEventListener("changed-elsewhere", catchUp);
statusEvents.addEventListener("recovered", () => showProblem(""));
addEventListener("hashchange", openFromAddress);
addEventListener("beforeunload", (event) => hasUnsaved() && event.preventDefault());

transcript.open(current);
openFromAddress();
watchStatus();
