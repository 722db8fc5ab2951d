// Builds and updates elements. Text is only ever a text node, so no user's words become markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(element.style, value);
    else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

// h("a.big", {href}, "text"): the attributes may be left out.
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  return fill(element, rest[0]?.constructor === Object ? rest.shift() : {}, rest);
}

export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// Changes only what differs, so that a selection, a focus or a click outlasts an update.
// An element that stays keeps its first listeners: a listener must read its element's attributes.
export function show(parent, ...children) {
  match(parent, h("div", children));
}

function match(parent, model) {
  const wanted = [...model.childNodes];
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  wanted.forEach((next, place) => {
    const old = parent.childNodes[place];
    if (!old) parent.append(next);
    else if (old.nodeName !== next.nodeName || old.dataset?.kind !== next.dataset?.kind) old.replaceWith(next);
    else if (old.nodeType === Node.TEXT_NODE) {
      if (old.data !== next.data) old.data = next.data;
    } else if (!old.isEqualNode(next)) {
      for (const name of old.getAttributeNames()) if (!next.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of next.attributes) {
        if (name === "style") old.style.cssText = value;
        else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      }
      match(old, next);
    }
  });
}

// A title that starts with ">" is of a column of numbers.
export function table(titles, rows) {
  const align = (place) => (titles[place].startsWith(">") ? ".number" : "");
  return h("div.scroll", h("table",
    h("thead", h("tr", titles.map((title, place) => h(`th${align(place)}`, title.replace(">", ""))))),
    h("tbody", rows.map(({ href, current, cells }) =>
      h("tr", { "data-href": href, "aria-current": current ? "true" : null },
        cells.map((cell, place) => h(`td${align(place)}`, cell)))))));
}

// A row of buttons, of which one is chosen. `choices` is a list of [value, label].
export function chooser(kind, choices, chosen, choose) {
  return h("div.chooser", { "data-kind": kind }, choices.map(([value, label]) =>
    h("button", {
      value,
      "aria-pressed": String(value) === String(chosen),
      onclick: (event) => choose(event.currentTarget.value),
    }, label)));
}

export function facts(pairs) {
  return h("dl.facts", pairs.filter(([, value]) => value || value === 0)
    .map(([name, value]) => h("div", h("dt", name), h("dd", value))));
}
