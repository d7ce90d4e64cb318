// The Markdown that models write, as DOM nodes. Nothing is ever parsed as HTML, and images stay
// links, so a reply can neither run code nor make the browser fetch anything.

const FENCE = /^( *)(`{3,}|~{3,})[^`]*$/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)$/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_~|])/,
    /(?<ticks>`{1,3})(?<code>[^`].*?)\k<ticks>/,
    /!?\[(?<label>[^\][]+)\]\((?<url>(?:https?:\/\/|mailto:)[^\s)]+)\)/,
    /\*\*(?<strong>[^\s*](?:.*?\S)??|\*[^*]+\*)\*\*(?!\*)/,
    /~~(?<del>.+?)~~/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_](?:[^*\n]*?[^\s*_])??)\k<mark>(?![\w*])/,
  ].map((part) => part.source).join("|"),
  "g",
);
const DEEPEST = 16;

export function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

export function renderMarkdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

function blocks(lines, depth) {
  if (depth > DEEPEST) return [element("p", [lines.join("\n")])];
  const nodes = [];
  while (lines.length) {
    if (lines[0].trim()) nodes.push(takeBlock(lines, depth));
    else lines.shift();
  }
  return nodes;
}

// Each take function removes the lines that it used.
function takeBlock(lines, depth) {
  if (FENCE.test(lines[0])) return takeCode(lines);
  if (HEADING.test(lines[0])) {
    const [, marks, title] = lines.shift().match(HEADING);
    return element(`h${marks.length}`, inline(title));
  }
  if (RULE.test(lines[0])) {
    lines.shift();
    return element("hr");
  }
  if (QUOTE.test(lines[0])) {
    const quoted = takeWhile(lines, (line) => QUOTE.test(line));
    return element("blockquote", blocks(quoted.map((line) => line.replace(QUOTE, "")), depth + 1));
  }
  if (ITEM.test(lines[0])) return takeList(lines, depth);
  if (startsTable(lines)) return takeTable(lines);
  const starts = [FENCE, HEADING, RULE, QUOTE, ITEM];
  const goesOn = (line) => line.trim() && !starts.some((s) => s.test(line)) && !startsTable(lines);
  return element("p", inline([lines.shift(), ...takeWhile(lines, goesOn)].join("\n")));
}

function takeWhile(lines, test) {
  const taken = [];
  while (lines.length && test(lines[0])) taken.push(lines.shift());
  return taken;
}

function takeCode(lines) {
  const [, indent, fence] = lines.shift().match(FENCE);
  const closing = new RegExp(`^ *${fence}+ *$`);
  const code = takeWhile(lines, (line) => !closing.test(line));
  lines.shift();
  return element("pre", [element("code", [code.map(outdent(indent.length)).join("\n")])]);
}

function takeList(lines, depth) {
  const [, indent, first] = lines[0].match(ITEM);
  const list = first ? element("ol", [], { start: Number(first) }) : element("ul");
  const isInside = (line) => !line.trim() || line.search(/\S/) > indent.length;
  for (let item; (item = lines[0]?.match(ITEM)) && !item[2] === !first; ) {
    const width = item[0].length;
    const body = [lines.shift().slice(width), ...takeWhile(lines, isInside).map(outdent(width))];
    list.append(element("li", blocks(body, depth + 1), first ? { value: Number(item[2]) } : {}));
  }
  return list;
}

function outdent(width) {
  const spaces = new RegExp(`^ {0,${width}}`);
  return (line) => line.replace(spaces, "");
}

function startsTable(lines) {
  return lines[0].includes("|") && TABLE_RULE.test(lines[1] ?? "");
}

function takeTable(lines) {
  const row = (line, tag) => {
    const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", cells.map((cell) => element(tag, inline(cell.trim()))));
  };
  const [head, , ...body] = takeWhile(lines, (line) => line.includes("|"));
  return element("table", [row(head, "th"), ...body.map((line) => row(line, "td"))]);
}

function inline(text) {
  const nodes = [];
  let done = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(done, match.index), span(match.groups));
    done = match.index + match[0].length;
  }
  return [...nodes, text.slice(done)];
}

function span({ escaped, code, label, url, strong, del, em }) {
  if (escaped) return escaped;
  if (code) return element("code", [code]);
  if (url) return element("a", [label], { href: url, title: url, target: "_blank", rel: "noreferrer" });
  return element(strong ? "strong" : del ? "del" : "em", inline(strong ?? del ?? em));
}
