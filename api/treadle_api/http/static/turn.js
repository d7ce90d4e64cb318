// Shows one question and its reply, with their buttons.

import { submitOnEnter } from "./composer.js";
import { counted, element, fromTemplate, patch, setText } from "./dom.js";
import { copy } from "./export.js";
import { renderMarkdown } from "./markdown.js";

const ENDINGS = {
  length: "Cut off at the length limit",
  stopped: "Stopped",
  broken: "Broken off",
  unfinished: "Unfinished",
};

export class TurnView {
  node = fromTemplate("turn");
  #turn = null;
  #drawnText = "";

  // `resend` takes a question, and resolves to whether it was answered.
  constructor(resend) {
    const on = (selector, type, act) => this.#part(selector).addEventListener(type, act);
    on(".copy-question", "click", () => copy(this.#turn.question.text));
    on(".copy-reply", "click", () => copy(this.#turn.reply.text));
    on(".answer", "click", ({ target }) => {
      const block = target.closest(".copy-code")?.closest(".code");
      if (block) copy(block.querySelector("code").textContent.replace(/\n$/, ""));
    });
    on(".regenerate", "click", () => resend(this.#turn.question));
    on(".edit", "click", () => this.#edit(this.#turn.question.text));
    on(".editor", "reset", () => this.#closeEditor());
    on(".editor", "keydown", ({ key }) => key === "Escape" && this.#closeEditor());
    on(".editor", "submit", async (event) => {
      event.preventDefault();
      const question = { ...this.#turn.question, text: this.#part("textarea").value };
      if (!question.text.trim() && !question.images.length) return;
      this.#closeEditor();
      if (!(await resend(question))) this.#edit(question.text);
    });
    submitOnEnter(this.#part("textarea"));
  }

  // `later` is how many turns follow, and `isBusy` whether the conversation awaits a reply.
  show(turn, later, isBusy, isSaving) {
    if (turn.question !== this.#turn?.question) this.#showQuestion(turn.question);
    this.#turn = turn;
    this.#showReply(turn.reply, isBusy && !later);
    // A reply looks finished only once a reload would bring all of it back.
    const isOpen = (isBusy || isSaving) && !later;
    setText(this.#part("footer"), isOpen ? "…" : figuresOf(turn.reply));
    this.#part(".edit").disabled = this.#part(".editor .primary").disabled = isBusy;
    this.#part(".regenerate").hidden = isBusy || later > 0;
    const replaced = later ? `the ${2 * later + 1} messages below` : "the reply";
    setText(this.#part(".replaces"), `This replaces ${replaced}.`);
  }

  #part(selector) {
    return this.node.querySelector(selector);
  }

  #showQuestion({ text, images }) {
    setText(this.#part(".question"), text);
    const pictures = images.map(({ name, url }) => element("img", { alt: name, src: url }));
    patch(this.#part(".images"), pictures);
  }

  #showReply(reply, isRunning) {
    setText(this.#part(".author"), reply.model);
    setText(this.#part(".left-out"), leftOutNote(reply.leftOut));
    this.#part(".thinking").hidden = !reply.reasoning;
    setText(this.#part(".thought"), reply.reasoning);
    if (reply.text !== this.#drawnText) patch(this.#part(".answer"), renderMarkdown(reply.text));
    this.#drawnText = reply.text;
    this.#part(".copy-reply").hidden = isRunning;
  }

  #edit(text) {
    this.#part(".editor").hidden = false;
    Object.assign(this.#part("textarea"), { value: text }).focus();
  }

  #closeEditor() {
    this.#part(".editor").hidden = true;
    this.#part(".edit").focus();
  }
}

function leftOutNote({ turns, images }) {
  const notes = [];
  if (turns) notes.push(`The first ${2 * turns} messages were left out, to fit the model's context.`);
  if (images) notes.push(`The model's limit on images left out ${counted(images, "earlier image")}.`);
  return notes.join(" ");
}

function figuresOf({ usage, speed, ending }) {
  const cached = usage?.prompt_tokens_details?.cached_tokens?.toLocaleString("en");
  const notes = [
    usage && counted(usage.completion_tokens, "token"),
    speed && `${speed.toFixed(1)} tokens/s`,
    cached && `${cached} of ${counted(usage.prompt_tokens, "prompt token")} cached`,
    ENDINGS[ending],
  ];
  return notes.filter(Boolean).join(" · ");
}
