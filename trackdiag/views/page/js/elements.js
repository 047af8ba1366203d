// Makes elements and words. Text from a run is only ever set as text, never as markup.

function add(parent, tag, text, className) {
  const element = parent.appendChild(document.createElement(tag));
  if (text !== undefined) element.textContent = text;
  if (className) element.className = className;
  return element;
}

function button(parent, text, onclick, className) {
  return Object.assign(add(parent, "button", text, className), { type: "button", onclick });
}

// A row of buttons of which one is pressed. It returns the function that presses one.
function choices(parent, label, options, onpick) {
  const group = Object.assign(add(parent, "div", undefined, "choices"), { role: "group", ariaLabel: label });
  const buttons = options.map(([value, text]) => [value, button(group, text, () => onpick(value))]);
  return (chosen) => buttons.forEach(([value, own]) => (own.ariaPressed = value === chosen));
}

// A part of the page that is built again only when its data changes, so that a live page keeps the reader's place.
function region(parent, className, build) {
  const element = add(parent, "div", undefined, className);
  let last;
  return (data) => {
    if (last === (last = JSON.stringify(data))) return;
    element.replaceChildren();
    build(element, data);
  };
}

function shown(value) {
  if (value === null || value === undefined) return "";
  if (value.nonfinite) return value.nonfinite === "nan" ? "NaN" : value.nonfinite;
  if (typeof value !== "number") return String(value);
  if (Number.isSafeInteger(value)) return value.toLocaleString("en");
  const size = Math.abs(value);
  return size < 1e-3 || size >= 1e5 ? value.toExponential(2) : String(Number(value.toPrecision(4)));
}

function definitions(parent, pairs) {
  const list = add(parent, "dl");
  for (const [name, value] of pairs) if (shown(value)) add(list, "dt", name), add(list, "dd", shown(value));
}

// Names lose their beginning, since it is the end that tells `lora_A` from `lora_B`.
function shortNames(names, most) {
  let shared = names.length > 1 && names.some((name) => name.length > most) ? names[0] : "";
  for (const name of names) while (!name.startsWith(shared)) shared = shared.slice(0, -1);
  const start = shared.lastIndexOf(".") + 1;
  return names.map((whole) => {
    const name = whole.slice(start);
    if (name.length <= most) return name;
    const index = (name.match(/\d+\./)?.[0] ?? "").slice(0, 5); // of the block, which must not be lost either
    const end = name.slice(index.length + 1 - most);
    return name.indexOf(index) < name.length - end.length ? index + "…" + end : "…" + name.slice(1 - most);
  });
}

const isInside = (name, layer) => name === layer || name.startsWith(layer + ".");
const isRelated = (name, layer) => isInside(name, layer) || isInside(layer, name);
const closest = (items, distance) => items.reduce((a, b) => (distance(b) < distance(a) ? b : a), items[0]);
const nearest = (steps, step) => closest(steps, (own) => Math.abs(own - step));
const matches = (text, search) => search.toLowerCase().split(/\s+/).every((word) => text.toLowerCase().includes(word));
