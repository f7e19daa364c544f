// Joins the form, the server and the answers.

import { renderAnswers } from "./answers.js";
import { one } from "./dom.js";
import { addQuestion, readRequest } from "./editor.js";
import { acceptImages, readImages } from "./images.js";
import { curl, python, toJson } from "./snippets.js";

const ROOT = new URL(".", location).href.slice(0, -1); // a proxy may serve all this below a path
const ITEMS = { choice: "option", score: "level" };
const STATE = "I was charged twice for my order last week and nobody has replied. I want my money back today!";
const QUESTIONS = [
  {
    id: "team",
    instructions: "Which team should handle this message?",
    rows: [
      ["shipping", "late or lost parcels"],
      ["billing", "charges, invoices and refunds"],
      ["technical", "bugs and login problems"],
    ],
  },
  { id: "urgency", type: "score", instructions: "How urgent is it?", rows: [["not urgent"], ["urgent"], ["very urgent"]] },
  { id: "happy", type: "noul", instructions: "Is the customer happy?" },
];

const form = one("#request");
let running = new AbortController();
let answered = { body: "", response: "" };

// Tells one request from another without spelling out its images.
const identity = (request, images) => toJson(request) + images.map(({ number }) => number);

function refresh() {
  const request = readRequest();
  const view = one("#views :checked").value;
  const snippet = { curl, python, response: () => answered.response }[view];
  one("#code").textContent = snippet(request, ROOT, !one("#key-section").hidden, readImages().map(({ name }) => name));
  one("#copy").textContent = "Copy";
  one("#answers").classList.toggle("stale", identity(request, readImages()) !== answered.body);
}

function show({ status = "", error = "" }) {
  one("#status").textContent = status;
  one("#error").textContent = error;
  one("#error").hidden = !error;
}

// A fault's place reads as it does in the form: without "body", and without the question's type.
function explain(detail) {
  if (!Array.isArray(detail)) return detail.message;
  const place = (loc) => loc.filter((_, index) => index !== 0 && index !== 3).join(".");
  const words = ({ loc, msg, type }) => (type === "too_short" ? `Add at least one ${ITEMS[loc[3]] ?? "question"}` : msg);
  return detail.map((fault) => [place(fault.loc), words(fault)].filter(Boolean).join(": ")).join("\n");
}

// Waits for a server that is still loading its model.
async function call(path, options) {
  const key = one("#key").value.trim();
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  for (;;) {
    const response = await fetch(ROOT + path, { ...options, headers });
    const body = await response.json();
    if (response.ok) return { body, headers: response.headers };
    if (response.status === 401) {
      one("#key-section").hidden = false;
      one("#key").focus();
      if (!key) throw new Error("This server needs an API key.");
    }
    if (body.detail.error_type !== "not_ready") throw new Error(explain(body.detail));
    show({ status: "Waiting for the model to load…" });
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}

async function decide() {
  running.abort(); // the server stops work on a request whose connection closes
  const { signal } = (running = new AbortController());
  const request = readRequest();
  const images = readImages();
  const sent = toJson({ ...request, images: images.length ? images.map(({ url }) => url) : undefined });
  try {
    const [model] = (await call("/v1/models", { signal })).body.models;
    one("#model").textContent = model.name;
    one("#model").title = model.description;
    show({ status: "Deciding…" });
    const started = performance.now();
    const { body, headers } = await call("/v1/systemone", { method: "POST", body: sent, signal });
    const total = performance.now() - started;
    const inModel = Number(headers.get("server-timing")?.match(/decide;dur=([\d.]+)/)?.[1] ?? total);
    const [tokens, all, own] = [body.usage.input_tokens, total, inModel].map((n) => Math.round(n).toLocaleString("en"));
    show({ status: `${tokens} tokens · ${own} ms to decide · ${all} ms in all` });
    one("#answers").replaceChildren(...renderAnswers(request.questions, body.answers));
    one("#answers").hidden = false;
    answered = { body: identity(request, images), response: JSON.stringify(body, null, 2) };
  } catch (error) {
    if (signal.aborted) return;
    const unreachable = error instanceof TypeError || error instanceof SyntaxError;
    show({ error: unreachable ? "The server did not answer. Is it still running?" : error.message });
    one("#answers").hidden = true;
    answered = { body: "", response: "" };
  }
  refresh();
}

async function copy() {
  try {
    await navigator.clipboard.writeText(one("#code").textContent);
    one("#copy").textContent = "Copied";
  } catch {
    // Browsers keep the clipboard from pages that came over plain HTTP from another machine.
    getSelection().selectAllChildren(one("#code"));
    one("#copy").textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl C";
  }
}

form.onsubmit = async (event) => {
  event.preventDefault();
  await decide();
  // In one column, the answers lie below the form.
  if (one("#outcome").getBoundingClientRect().top > innerHeight / 2) one("#outcome").scrollIntoView();
};
document.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    form.requestSubmit();
  }
};
form.oninput = one("#views").oninput = refresh;
one("#add-question").onclick = () => one(".instructions", addQuestion()).focus();
one("#copy").onclick = copy;
acceptImages((error) => show({ error: error.message }));

one("#state").value = STATE;
for (const question of QUESTIONS) addQuestion(question);
decide();
