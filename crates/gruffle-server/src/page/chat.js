// The chat page. Settings last in the browser, and the conversation as long as its tab.

import { element, markdown } from "./markdown.js";

const $ = (selector) => document.querySelector(selector);
const form = $("#settings");
const numbers = [...form.querySelectorAll("[type=number]")];

const newChat = () => ({ id: Math.random().toString(36).slice(2), turns: [] });
let chat = JSON.parse(sessionStorage.getItem("chat-v1")) ?? newChat();
// Aborts the answer that is streaming, if one is.
let running = null;

async function call(path, options = {}) {
  const headers = { "content-type": "application/json", "x-conversation-id": chat.id };
  if (form.key.value) headers.authorization = `Bearer ${form.key.value}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) throw new Error("This server needs an API key: enter it under Settings.");
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let buffer = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the answer ended.");
    const lines = (buffer + value).split("\n");
    buffer = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

function requestBody() {
  const system = form.system.value.trim() ? [{ role: "system", content: form.system.value }] : [];
  const messages = [...system, ...chat.turns.map(({ role, content }) => ({ role, content }))];
  const given = numbers.filter((input) => input.value).map((input) => [input.name, input.valueAsNumber]);
  // A top-p alone would turn off the built-in top-k and min-p, which the form shows as being in force.
  for (const input of form.top_p.value ? [form.top_k, form.min_p] : []) {
    if (!input.value && input.placeholder) given.push([input.name, Number(input.placeholder)]);
  }
  return JSON.stringify({ messages, stream: true, stream_options: { include_usage: true }, ...Object.fromEntries(given) });
}

async function answer() {
  const body = requestBody();
  const turn = { role: "assistant", content: "", reasoning: "", note: "…" };
  const { turns } = chat;
  turns.push(turn);
  running = new AbortController();
  $("#error").textContent = "";
  showAll();
  let [tokens, firstAt, ending] = [0, 0, ""];
  try {
    for await (const chunk of chunks(await call("v1/chat/completions", { method: "POST", body, signal: running.signal }))) {
      const { delta, finish_reason } = chunk.choices[0] ?? {};
      const [content, reasoning] = [delta?.content ?? "", delta?.reasoning_content ?? ""];
      turn.content += content;
      turn.reasoning += reasoning;
      if (finish_reason === "length") ending = " · cut off at the limit";
      tokens = chunk.usage?.completion_tokens ?? tokens + (content || reasoning ? 1 : 0);
      if (!tokens) continue;
      firstAt ||= performance.now();
      const speed = (1000 * (tokens - 1)) / Math.max(1, performance.now() - firstAt);
      turn.note = `${tokens} tokens · ${speed.toFixed(1)} tokens/s${ending}`;
      showLastSoon();
    }
  } catch (error) {
    if (error.name !== "AbortError") $("#error").textContent = error.message;
    turn.note += " · stopped";
  }
  if (!turn.content && !turn.reasoning) turns.pop();
  running = null;
  following(() => showAll(false));
}

function view({ role, content, reasoning, note }, isOpen = false) {
  if (role === "user") return element("article", [content], { className: role });
  const thoughts = element("details", [element("summary", ["Reasoning"]), ...markdown(reasoning)], { open: isOpen });
  return element("article", [reasoning ? thoughts : "", ...markdown(content), element("small", [note])], { className: role });
}

function showAll(scrolls = true) {
  $("#turns").replaceChildren(...chat.turns.map((turn) => view(turn)));
  $("#turns").ariaBusy = Boolean(running);
  $("#send").hidden = Boolean(running);
  $("#stop").hidden = !running;
  $("#regenerate").hidden = Boolean(running) || !chat.turns.length;
  if (scrolls) $("main").scrollTop = $("main").scrollHeight;
  if (!running) sessionStorage.setItem("chat-v1", JSON.stringify(chat));
}

// Keeps the end in view, unless the reader has scrolled away from it.
function following(change) {
  const main = $("main");
  const atEnd = main.scrollHeight - main.scrollTop - main.clientHeight < 40;
  change();
  if (atEnd) main.scrollTop = main.scrollHeight;
}

// Tokens come far faster than frames.
let frame = 0;
function showLastSoon() {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(() => {
    const turn = chat.turns.at(-1);
    if (running && turn) following(() => $("#turns").lastChild.replaceWith(view(turn, !turn.content)));
  });
}

async function applySettings() {
  document.documentElement.style.colorScheme = form.theme.value;
  try {
    const { model_alias, default_generation_settings: { params } } = await (await call("props")).json();
    $("#model").textContent = model_alias;
    $("#error").textContent = "";
    for (const input of numbers) input.placeholder = params[input.name] ?? input.placeholder;
  } catch (error) {
    $("#error").textContent = error.message;
  }
}

$("#composer").onsubmit = (event) => {
  event.preventDefault();
  const text = $("#draft").value.trim();
  if (running || !text) return;
  // Templates insist on turns, so a message that got no answer is joined by the next.
  const unanswered = chat.turns.at(-1)?.role === "user" ? [chat.turns.pop().content] : [];
  chat.turns.push({ role: "user", content: [...unanswered, text].join("\n\n") });
  $("#draft").value = "";
  answer();
};
$("#draft").onkeydown = (event) => {
  // A phone's keyboard has no Shift-Enter, so there Enter starts a new line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  $("#composer").requestSubmit();
};
$("#stop").onclick = () => running?.abort();
$("#regenerate").onclick = () => {
  if (chat.turns.at(-1).role === "assistant") chat.turns.pop();
  answer();
};
$("#clear").onclick = () => {
  running?.abort();
  chat = newChat();
  $("#error").textContent = "";
  showAll();
  $("#draft").focus();
};
$("#open-settings").onclick = () => $("dialog").showModal();
$("dialog").onclose = () => {
  localStorage.setItem("settings-v1", JSON.stringify(Object.fromEntries(new FormData(form))));
  applySettings();
};

for (const [name, value] of Object.entries(JSON.parse(localStorage.getItem("settings-v1")) ?? {})) {
  if (form[name]) form[name].value = value;
}
showAll();
applySettings();
