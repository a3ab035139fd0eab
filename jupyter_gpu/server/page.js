"use strict";
// Names come from other people's processes and files: they are only ever set as textContent.

const API = location.pathname.replace(/\/$/, "") + "/api/";
const PERIOD_MS = 2000;
const TIMEOUT_MS = 15000;
const SHORTEST_SPAN_MS = 60 * 1000;
const LONGEST_SPAN_MS = 10 * 60 * 1000;
const UNKNOWN = "–";

const cards = new Map();
let lastAnswer = null;

function bytes(size) {
  if (size == null) return UNKNOWN;
  return size >= 2 ** 30 ? `${(size / 2 ** 30).toFixed(1)} GiB` : `${Math.round(size / 2 ** 20)} MiB`;
}

function figure(value, unit) {
  return value == null ? UNKNOWN : `${Math.round(value)}${unit}`;
}

// Writing to a node ends a selection in it, so a text that is selected or unchanged is left alone.
function write(element, text) {
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && selection.containsNode(element, true);
  if (element.textContent !== String(text) && !isSelected) element.textContent = text;
}

function usedOf({ memory_used, memory_total }) {
  return memory_total == null ? UNKNOWN : `${bytes(memory_used)} / ${bytes(memory_total)}`;
}

// An unknown value, or a time when the page was asleep, leaves a gap.
function line(points, field, now, span) {
  return points
    .map((point, i) => {
      if (point[field] == null) return "";
      const before = points[i - 1];
      const joined = before && before[field] != null && point.time - before.time < TIMEOUT_MS;
      const place = `${(600 * (1 - (now - point.time) / span)).toFixed(1)} ${100 - point[field]}`;
      return joined ? `L${place}` : `M${place}h0`;
    })
    .join("");
}

function drawChart(card, gpu, now) {
  const known = gpu.memory_used != null && gpu.memory_total;
  const memory = known ? (100 * gpu.memory_used) / gpu.memory_total : null;
  card.points.push({ time: now, memory, utilization: gpu.utilization });
  card.points = card.points.filter((point) => now - point.time <= LONGEST_SPAN_MS);
  const minutes = Math.max(1, Math.ceil((now - card.points[0].time) / SHORTEST_SPAN_MS));
  for (const field of ["memory", "utilization"]) {
    const path = line(card.points, field, now, minutes * SHORTEST_SPAN_MS);
    card.element.querySelector(`path.${field}`).setAttribute("d", path);
  }
  write(card.element.querySelector(".since"), `${minutes} min ago`);
}

// Each row has a key, and stays the same element for as long as its key is there.
function drawTable(table, rows) {
  table.hidden = !rows.length;
  const body = table.tBodies[0];
  const old = new Map([...body.rows].map((row) => [row.dataset.key, row]));
  const selection = getSelection();
  const mayReorder = selection.isCollapsed || !selection.containsNode(body, true);
  rows.forEach(({ key, texts, bold }, place) => {
    const row = old.get(String(key)) ?? body.insertRow();
    old.delete(String(key));
    row.dataset.key = key;
    row.classList.toggle("notebook", Boolean(bold));
    texts.forEach((text, column) => write(row.cells[column] ?? row.insertCell(), text));
    if (mayReorder && body.rows[place] !== row) body.insertBefore(row, body.rows[place]);
  });
  for (const row of old.values()) row.remove();
}

function processRow({ notebook, name, pid, memory }) {
  return { key: pid, texts: [notebook ?? name ?? "unidentified", pid, bytes(memory)], bold: notebook != null };
}

function drawCard(gpu, processes, notes, now) {
  if (!cards.has(gpu.index)) {
    const element = document.getElementById("card").content.firstElementChild.cloneNode(true);
    document.getElementById("cards").append(element);
    cards.set(gpu.index, { element, points: [] });
  }
  const card = cards.get(gpu.index);
  const texts = {
    h2: `GPU ${gpu.index} · ${gpu.name ?? "unknown"}`,
    ".problem": gpu.error ? `This card does not answer: ${gpu.error}. Check with nvidia-smi.` : "",
    ".notes": notes.filter((note) => note.gpu === gpu.index).map((note) => note.text).join("\n"),
    "[data-field=memory]": usedOf(gpu),
    "[data-field=utilization]": figure(gpu.utilization, "%"),
    "[data-field=temperature]": figure(gpu.temperature, " °C"),
    "[data-field=power]": figure(gpu.power, " W"),
  };
  for (const [selector, text] of Object.entries(texts)) {
    write(card.element.querySelector(selector), text);
  }
  drawChart(card, gpu, now);
  const slices = gpu.mig_slices.map((slice, place) => ({ key: place, texts: [place, usedOf(slice)] }));
  drawTable(card.element.querySelector(".slices"), slices);
  drawTable(card.element.querySelector(".processes"), processes.filter((p) => p.gpu === gpu.index).map(processRow));
}

function draw({ gpus, processes, notes, problem }) {
  const now = Date.now();
  for (const [index, card] of cards) {
    card.element.hidden = !gpus.some((gpu) => gpu.index === index);
  }
  for (const gpu of gpus) drawCard(gpu, processes, notes, now);
  const notice = document.getElementById("notice");
  write(notice, problem ?? "");
  notice.hidden = !problem;
}

async function read() {
  const abort = new AbortController();
  const timer = setTimeout(() => abort.abort(), TIMEOUT_MS);
  try {
    const headers = { "X-XSRFToken": document.body.dataset.xsrf };
    const response = await fetch(API + "overview", { headers, signal: abort.signal });
    if (response.ok) return { overview: await response.json() };
    if (response.status === 403) return { failure: "Not logged in: reload the page" };
    return { failure: (await response.json()).message };
  } catch {
    return { failure: "No answer from the server" };
  } finally {
    clearTimeout(timer);
  }
}

async function poll() {
  if (!document.hidden) {
    const { overview, failure } = await read();
    if (overview) {
      draw(overview);
      lastAnswer = new Date().toLocaleTimeString();
    }
    document.body.classList.toggle("stale", !overview);
    const age = lastAnswer ? ` · last read at ${lastAnswer}` : "";
    write(document.getElementById("status"), overview ? `Live · ${lastAnswer}` : failure + age);
  }
  setTimeout(poll, PERIOD_MS);
}

// The server has set its login cookie by now; keep the token out of the history and bookmarks.
history.replaceState(null, "", location.pathname);
poll();
