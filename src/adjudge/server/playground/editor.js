// The form. It is the only copy of the request: `readRequest` builds one from it whenever it is needed.

import { all, fromTemplate, one } from "./dom.js";
import { Json } from "./snippets.js";

const list = one("#questions");
const changed = () => list.dispatchEvent(new Event("input", { bubbles: true }));

function removable(element, focusNext) {
  one(".remove", element).onclick = () => {
    element.remove();
    focusNext.focus();
    changed();
  };
}

function addRow(criteria, ...values) {
  const row = fromTemplate(criteria.dataset.type);
  all("input, textarea", row).forEach((input, place) => (input.value = values[place] ?? ""));
  removable(row, one(".add", criteria));
  one(".rows", criteria).append(row);
  return row;
}

function freeId() {
  const taken = new Set(all(".id", list).map((input) => input.value));
  let number = taken.size + 1;
  while (taken.has(`q${number}`)) number++;
  return `q${number}`;
}

// A question keeps the rows of every type, so that trying another type loses nothing.
export function addQuestion({ id = freeId(), type = "choice", instructions = "", rows = [[], []] } = {}) {
  const question = fromTemplate("question");
  const select = one(".type", question);
  one(".id", question).value = id;
  one(".instructions", question).value = instructions;
  select.value = type;
  select.oninput = () => all(".criteria", question).forEach((set) => (set.hidden = set.dataset.type !== select.value));
  select.oninput();
  for (const button of all(".add", question)) {
    const criteria = button.parentElement;
    for (const values of criteria.dataset.type === type ? rows : [[], []]) addRow(criteria, ...values);
    button.onclick = () => one("input", addRow(criteria)).focus();
  }
  removable(question, one("#add-question"));
  list.append(question);
  changed();
  return question;
}

function markRepeats(inputs, what) {
  const seen = new Set();
  for (const input of inputs) {
    input.setCustomValidity(input.value && seen.has(input.value) ? `Another ${what} has this name.` : "");
    seen.add(input.value);
  }
}

// Rows that were left empty are skipped.
function readCriteria(type, criteria) {
  if (type === "noul") {
    const sides = all("input", criteria).filter((input) => input.value);
    return sides.length ? new Map(sides.map((input) => [input.className, input.value])) : undefined;
  }
  if (type === "score") return all("input", criteria).map((input) => input.value).filter(Boolean);
  markRepeats(all(".name", criteria), "option");
  const options = new Map();
  for (const [name, description] of all(".row", criteria).map((row) => all("input, textarea", row))) {
    if (name.value) options.set(name.value, description.value || null);
    else if (description.value) name.setCustomValidity("This option needs a name.");
  }
  return options;
}

function readState() {
  const state = one("#state");
  if (!one("#state-is-json").checked) return state.value;
  try {
    return new Json(state.value);
  } catch (error) {
    state.setCustomValidity(`This is not JSON: ${error.message}`);
    return state.value;
  }
}

// Names are keys of Maps: an object would move "2" before "10", and lose "__proto__".
export function readRequest() {
  for (const field of all("#state, #questions input")) field.setCustomValidity("");
  markRepeats(all(".id", list), "question");
  const questions = new Map();
  for (const question of list.children) {
    const type = one(".type", question).value;
    questions.set(one(".id", question).value, {
      type,
      instructions: one(".instructions", question).value || undefined,
      criteria: readCriteria(type, one(`[data-type=${type}]`, question)),
    });
  }
  return { state: readState(), questions };
}
