// Opens, saves and deletes conversations, so that neither a failed save nor a second tab loses one.

import * as database from "./database.js";
import { toast } from "./notices.js";

const TITLE_LENGTH = 60;
const CAUSES = {
  QuotaExceededError: "the browser's storage is full. Delete other conversations",
  VersionError: "a newer version of this page has used the storage. Update the server",
};
const BLOCKED = "the browser's storage is blocked or broken. Allow this site to store data";

// It fires "changed" after a save or a deletion here, and "changed-elsewhere" after another tab's.
export const conversationEvents = new EventTarget();
const otherTabs = new BroadcastChannel("treadle");
otherTabs.onmessage = () => conversationEvents.dispatchEvent(new Event("changed-elsewhere"));

// Those that are ahead of their stored form: a reply is on its way, or a save has not succeeded.
const held = new Set();
let queue = Promise.resolve();
let listingError = null;

// Not randomUUID, which a page that comes over plain HTTP lacks.
const randomId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export class Conversation {
  id = randomId();
  revision = null;
  updated = 0;
  turns = [];
  running = null; // the AbortController of a reply on its way
  pendingSaves = 0;
  saveError = null;
  isDeleted = false;

  get title() {
    const { text = "", images = [] } = this.turns[0]?.question ?? {};
    const words = text.trim().replace(/\s+/g, " ") || (images[0]?.name ?? "");
    return [...words].slice(0, TITLE_LENGTH).join("");
  }

  get isHeld() {
    return Boolean(this.running) || held.has(this);
  }

  toJSON() {
    const { id, revision, title, updated, turns } = this;
    return { version: database.VERSION, id, revision, title, updated, turns };
  }
}

const heldWith = (id) => [...held].find((conversation) => conversation.id === id);

export function hold(conversation) {
  held.add(conversation);
}

// Returns null if there is none with this id.
export async function openConversation(id) {
  const record = heldWith(id) ? null : await database.read(id);
  if (!record || heldWith(id)) return heldWith(id) ?? null;
  const { revision, updated, turns } = record;
  return Object.assign(new Conversation(), { id, revision, updated, turns });
}

// The newest first.
export async function listConversations() {
  listingError = null;
  const stored = await database.list().catch((error) => void (listingError = error));
  const others = (stored ?? []).filter(({ id }) => !heldWith(id));
  const entries = [...others, ...[...held].filter(({ turns }) => turns.length)];
  return entries.sort((one, other) => other.updated - one.updated);
}

export function hasUnsaved() {
  return [...held].some((each) => each.saveError || (each.pendingSaves && !each.running));
}

// Empty if all is well.
export function storageWarning() {
  const error = [...held].find(({ saveError }) => saveError)?.saveError ?? listingError;
  if (!error) return "";
  const cause = CAUSES[error.name] ?? BLOCKED;
  return `Conversations are not being saved, because ${cause}, or download what you want to keep.`;
}

// One at a time, since each save must know the revision that the last one wrote.
function inTurn(work) {
  const done = queue.then(work).finally(() => {
    conversationEvents.dispatchEvent(new Event("changed"));
    otherTabs.postMessage(null);
  });
  queue = done.catch(() => {});
  return done;
}

export function save(conversation) {
  if (conversation.isDeleted) return;
  conversation.updated = Date.now();
  conversation.pendingSaves += 1;
  hold(conversation);
  inTurn(async () => {
    if (conversation.isDeleted) return;
    conversation.saveError = await write(conversation).catch((error) => error ?? new Error());
    conversation.pendingSaves -= 1;
    const isSettled = !conversation.saveError || !conversation.turns.length;
    if (isSettled && !conversation.pendingSaves && !conversation.running) held.delete(conversation);
  });
}

async function write(conversation) {
  const record = { ...conversation.toJSON(), revision: randomId() };
  if (!(await database.write(record, conversation.revision))) {
    conversation.id = record.id = randomId();
    await database.write(record, null);
    toast("Another tab changed this conversation too. Both versions are in the list.");
  }
  conversation.revision = record.revision;
}

function abandon(conversation) {
  conversation.isDeleted = true;
  conversation.running?.abort();
  held.delete(conversation);
}

export async function deleteConversation(id) {
  const conversation = heldWith(id);
  if (conversation) abandon(conversation);
  await inTurn(() => (conversation?.saveError && !conversation.revision) || database.remove(id));
  for (const each of held) if (each.saveError) save(each); // there may be room now
}

export function deleteAllConversations() {
  held.forEach(abandon);
  return inTurn(database.clear);
}
