// The Markdown that models write, as DOM nodes. No string is ever parsed as HTML, so a model's HTML stays text.

export function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const FENCE = /^(\s*)(`{3,}|~{3,})([^`]*)$/;
const HEADING = /^(#{1,6})\s+(.*)/;
const RULE = /^\s*([-*_])(?:\s*\1){2,}\s*$/;
const QUOTE = /^\s*> ?/;
const ITEM = /^(\s*)([-*+]|\d{1,9}[.)])\s+/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[\s|:-]+$/;

// Each reader takes its block's lines from the front of `lines`.
const BLOCKS = [
  [FENCE, code],
  [HEADING, heading],
  [RULE, rule],
  [QUOTE, quote],
  [ITEM, list],
];

export function markdown(text) {
  return blocks(text.split(/\r?\n/));
}

function blocks(lines) {
  const nodes = [];
  while (takeWhile(lines, (line) => !line.trim()) && lines.length) {
    const [pattern, read] = BLOCKS.find(([pattern]) => pattern.test(lines[0])) ?? [];
    nodes.push(read ? read(lines, lines[0].match(pattern)) : startsTable(lines) ? table(lines) : paragraph(lines));
  }
  return nodes;
}

function takeWhile(lines, test) {
  const taken = [];
  while (lines.length && test(lines[0])) taken.push(lines.shift());
  return taken;
}

const indentOf = (line) => line.length - line.trimStart().length;
const outdent = (line, width) => line.slice(Math.min(width, indentOf(line)));
const startsTable = (lines) => lines[0].includes("|") && TABLE_RULE.test(lines[1] ?? "");

function paragraph(lines) {
  const goesOn = (line) => line.trim() && !startsTable(lines) && !BLOCKS.some(([pattern]) => pattern.test(line));
  return element("p", inline(takeWhile(lines, goesOn).join("\n")));
}

// A fence that is still open, as one is while it streams, runs to the end.
function code(lines, [, indent, fence, language]) {
  lines.shift();
  const body = takeWhile(lines, (line) => !line.trim().startsWith(fence));
  lines.shift();
  const text = body.map((line) => outdent(line, indent.length)).join("\n");
  // Browsers offer the clipboard only on localhost and over HTTPS.
  const copy = element("button", ["Copy"], { hidden: !navigator.clipboard });
  copy.onclick = () => navigator.clipboard.writeText(text).then(() => (copy.textContent = "Copied"));
  const caption = element("figcaption", [element("span", [language.trim()]), copy]);
  return element("figure", [caption, element("pre", [element("code", [text])])]);
}

function heading(lines, [, marks, text]) {
  lines.shift();
  return element(`h${marks.length}`, inline(text));
}

function rule(lines) {
  lines.shift();
  return element("hr");
}

function quote(lines) {
  const quoted = takeWhile(lines, (line) => QUOTE.test(line));
  return element("blockquote", blocks(quoted.map((line) => line.replace(QUOTE, ""))));
}

function list(lines, [, indent, firstMark]) {
  const isNumbered = (mark) => /\d/.test(mark);
  const node = isNumbered(firstMark) ? element("ol", [], { start: parseInt(firstMark, 10) }) : element("ul");
  while (lines.length) {
    const item = lines[0].match(ITEM);
    if (!item || isNumbered(item[2]) !== isNumbered(firstMark)) break;
    const first = lines.shift().slice(item[0].length);
    const rest = takeWhile(lines, (line) => !line.trim() || indentOf(line) > indent.length);
    node.append(element("li", blocks([first, ...rest.map((line) => outdent(line, item[0].length))])));
  }
  return node;
}

function table(lines) {
  const cells = (line) => line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  const row = (tag, line) => element("tr", cells(line).map((cell) => element(tag, inline(cell.trim()))));
  const [head, , ...body] = takeWhile(lines, (line) => line.includes("|"));
  return element("table", [row("th", head), ...body.map((line) => row("td", line))]);
}

const link = (href, children) => element("a", children, { href, target: "_blank", rel: "noopener noreferrer" });

// An image becomes a link: loading it would tell its host what the model put into the address.
const SPANS = [
  [/\\([\\`*_~|#<>[\]])/, ([, character]) => character],
  [/(`+)([^`].*?)\1(?!`)/, ([, , text]) => element("code", [text])],
  [/!?\[([^\]\n]*)\]\((https?:\/\/[^\s)]+)\)/, ([, text, href]) => link(href, [text || href])],
  [/https?:\/\/[^\s<>]*[^\s<>.,;:!?)'"*]/, ([href]) => link(href, [href])],
  [/\*\*(?=\S)(.+?)\*\*(?!\*)/, ([, text]) => element("strong", inline(text))],
  [/\*(?=[^\s*])([^*\n]*[^\s*])\*/, ([, text]) => element("em", inline(text))],
  [/\b_([^_\n]+)_\b/, ([, text]) => element("em", inline(text))],
  [/~~(?=\S)(.+?)~~/, ([, text]) => element("del", inline(text))],
];

function inline(text) {
  const nodes = [];
  for (;;) {
    const found = SPANS.map(([pattern, build]) => [text.match(pattern), build]).filter(([match]) => match);
    if (!found.length) return [...nodes, text];
    const [match, build] = found.reduce((first, next) => (next[0].index < first[0].index ? next : first));
    nodes.push(text.slice(0, match.index), build(match));
    text = text.slice(match.index + match[0].length);
  }
}
