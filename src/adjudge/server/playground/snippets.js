// A request as JSON, as a curl command and as Python.

const WIDTH = 60;
const PYTHON = { true: "True", false: "False", null: "None" };

// JSON that is sent as it was typed, so that its keys keep their order and its numbers their digits.
export class Json {
  constructor(text) {
    JSON.parse(text);
    this.text = text.trim();
  }
}

export function toJson(value, indent = "") {
  if (value instanceof Json) return value.text.replaceAll("\n", `\n${indent}`);
  if (value === null || typeof value === "string") return JSON.stringify(value);
  const inner = `${indent}  `;
  const [open, close] = Array.isArray(value) ? "[]" : "{}";
  const items = Array.isArray(value)
    ? value.map((item) => toJson(item, inner))
    : (value instanceof Map ? [...value] : Object.entries(value))
        .filter(([, item]) => item !== undefined)
        .map(([key, item]) => `${JSON.stringify(key)}: ${toJson(item, inner)}`);
  const line = items.join(", ");
  if (line.length <= WIDTH && !line.includes("\n")) return open + line + close;
  return `${open}\n${inner}${items.join(`,\n${inner}`)}\n${indent}${close}`;
}

// Strings are written afresh, since Python reads JSON's `\/` and surrogate pairs differently.
function toPython(value) {
  const literal = (token) => PYTHON[token] ?? JSON.stringify(JSON.parse(token));
  return toJson(value).replace(/"(?:[^"\\]|\\.)*"|true|false|null/g, literal);
}

const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// Neither snippet holds the key: both read it from the environment. Both read images from their files.
export function curl(request, root, keyed, files) {
  const opening = shellQuoted(`${toJson(request).slice(0, -1).trimEnd()},\n  "images": ["`);
  const encoded = files.map((name) => `"$(base64 < ${shellQuoted(name)})"`).join(` '", "' `);
  return [
    ...(files.length ? [`printf %s ${opening} ${encoded} '"]}' |`] : []),
    `curl ${shellQuoted(`${root}/v1/systemone`)}`,
    ...(keyed ? ['-H "Authorization: Bearer $TYPESAFE_API_KEY"'] : []),
    "-H 'Content-Type: application/json'",
    files.length ? "-d @-" : `-d ${shellQuoted(toJson(request))}`,
  ].join(" \\\n  ");
}

export function python(request, root, keyed, files) {
  const [imports, images, extra] = files.length
    ? [
        "from base64 import b64encode\nfrom pathlib import Path\n\n",
        `images = [b64encode(Path(name).read_bytes()).decode() for name in ${toPython(files)}]\n`,
        ', extra_body={"images": images}',
      ]
    : ["", "", ""];
  return `${imports}from typesafe_sdk import TypeSafeClient  # pip install typesafe-sdk

state = ${toPython(request.state)}
questions = ${toPython(request.questions)}
${images}
client = TypeSafeClient(base_url=${JSON.stringify(root)}${keyed ? ")  # reads TYPESAFE_API_KEY" : ', api_key="unused")'}
response = client.system_one(state, questions${extra})
print(response.answers)`;
}
