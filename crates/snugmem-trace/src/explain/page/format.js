// Sizes, counts and elements.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

function unitOf(bytes) {
  let power = 0;
  while (power < UNITS.length - 1 && bytes >= 1024 ** (power + 1)) power += 1;
  return { name: UNITS[power], bytes: 1024 ** power };
}

function size(bytes) {
  const unit = unitOf(bytes);
  return `${(bytes / unit.bytes).toFixed(unit.bytes > 1 ? 2 : 0)} ${unit.name}`;
}

const number = (value) => value.toLocaleString("en", { maximumFractionDigits: 6 });

const byId = (id) => document.getElementById(id);

// A string among `children` becomes a text node, so nothing from the file is ever markup.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS(byId("chart").namespaceURI, tag), attributes, children);

