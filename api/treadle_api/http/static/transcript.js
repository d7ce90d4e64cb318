// Shows the open conversation, and follows a reply as it grows.

import { page } from "./dom.js";
import { TurnView } from "./turn.js";

const LEAST_PAUSE_MS = 50;
// The browser often shares its cores with the model, so it draws for a tenth of the time at most.
const PAUSE_PER_DRAWING = 9;
const NEAR_THE_END_PX = 40;

export class Transcript {
  #resend;
  #conversation = null;
  #views = [];
  #wasBusy = false;
  #timer = 0;
  #pause = LEAST_PAUSE_MS;

  // `resend` takes a turn's index and its new question.
  constructor(resend) {
    this.#resend = resend;
  }

  open(conversation) {
    const isAnother = conversation.id !== this.#conversation?.id;
    if (isAnother) for (const view of this.#views.splice(0)) view.node.remove();
    this.#conversation = conversation;
    this.#draw();
    if (isAnother) scrollToEnd();
  }

  update() {
    if (Boolean(this.#conversation.running) !== this.#wasBusy) this.#draw();
    else this.#timer ||= setTimeout(() => this.#draw(), this.#pause);
  }

  #draw() {
    clearTimeout(this.#timer);
    this.#timer = 0;
    const began = performance.now();
    const { turns, running, pendingSaves } = this.#conversation;
    const isBusy = Boolean(running);
    const shouldFollow = (isBusy && !this.#wasBusy) || isReaderAtTheEnd();
    for (const view of this.#views.splice(turns.length)) view.node.remove();
    turns.forEach((turn, index) => {
      this.#views[index] ??= this.#addView(index);
      this.#views[index].show(turn, turns.length - index - 1, isBusy, pendingSaves > 0);
    });
    page.log.ariaBusy = String((this.#wasBusy = isBusy));
    if (shouldFollow) scrollToEnd();
    const pause = PAUSE_PER_DRAWING * (performance.now() - began);
    this.#pause = Math.min(1000, Math.max(LEAST_PAUSE_MS, pause));
  }

  #addView(index) {
    const view = new TurnView((question) => this.#resend(index, question));
    page.log.append(view.node);
    return view;
  }
}

function isReaderAtTheEnd() {
  const { scrollHeight, scrollTop, clientHeight } = page.scroller;
  const selection = getSelection();
  const isSelecting = !selection.isCollapsed && page.log.contains(selection.anchorNode);
  return scrollHeight - scrollTop - clientHeight < NEAR_THE_END_PX && !isSelecting;
}

function scrollToEnd() {
  page.scroller.scrollTop = page.scroller.scrollHeight;
}
