"use strict";
// Names, code and errors come from other people's processes and files: they are only ever set as textContent.

const API = location.pathname.replace(/\/$/, "") + "/api/";
const PERIOD_MS = 2000;
const TIMEOUT_MS = 15000;
const MINUTE_MS = 60 * 1000;
const RECENT_MS = 10 * MINUTE_MS;
const DAY_MS = 24 * 60 * MINUTE_MS;
const MINUTES_PER_POINT = 5; // of the long charts
const UNKNOWN = "–";

const recentPoints = new Map(); // by the card's index
let lastAnswer = null;
let day = { cards: {}, host: [], problem: null };
let dayRead = -Infinity;
let overview = null;
let states = null;
let clockOffset = 0; // of the server's clock from this device's

function serverNow() {
  return Date.now() + clockOffset;
}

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

function writeAll(element, texts) {
  for (const [selector, text] of Object.entries(texts)) write(element.querySelector(selector), text);
}

function duration(ms) {
  const minutes = Math.floor(ms / MINUTE_MS);
  if (minutes < 1) return `${Math.max(0, Math.floor(ms / 1000))} s`;
  if (ms >= 2 * DAY_MS) return `${Math.floor(ms / DAY_MS)} days`;
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

// In the reader's time zone, with the date unless it is today.
function clockTime(seconds) {
  const then = new Date(seconds * 1000);
  const isToday = then.toDateString() === new Date(serverNow()).toDateString();
  const date = isToday ? {} : { month: "short", day: "numeric" };
  return then.toLocaleString([], { ...date, hour: "numeric", minute: "2-digit" });
}

// Each item has a key, and stays the same element for as long as its key is there.
function drawList(parent, items, create, fill) {
  const old = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  const selection = getSelection();
  const mayReorder = selection.isCollapsed || !selection.containsNode(parent, true);
  items.forEach((item, place) => {
    const key = String(item.key);
    const child = old.get(key) ?? parent.appendChild(create());
    old.delete(key);
    child.dataset.key = key;
    fill(child, item);
    if (mayReorder && parent.children[place] !== child) parent.insertBefore(child, parent.children[place]);
  });
  for (const child of old.values()) child.remove();
}

function copyOf(template) {
  return () => document.getElementById(template).content.firstElementChild.cloneNode(true);
}

// An unknown value leaves a gap, and so does a point that is beyond its `reach` of the one before.
function line(points, field, span) {
  const now = serverNow();
  return points
    .map((point, i) => {
      if (point[field] == null) return "";
      const before = points[i - 1];
      const joined = before && before[field] != null && point.time - before.time <= before.reach;
      const x = Math.min(600, Math.max(0, 600 * (1 - (now - point.time) / span)));
      const place = `${x.toFixed(1)} ${+(100 - point[field]).toFixed(1)}`;
      return joined ? `L${place}` : `M${place}h0`;
    })
    .join("");
}

function drawLines(figure, points, span) {
  for (const field of ["memory", "utilization"]) {
    figure.querySelector(`path.${field}`).setAttribute("d", line(points, field, span));
  }
}

// One point for every `length` of the record's minutes, with their peak memory and mean load.
function pointsOf(minutes, length) {
  const groups = new Map();
  for (const row of minutes) {
    const place = Math.floor(row[0] / length);
    groups.set(place, [...(groups.get(place) ?? []), row]);
  }
  return [...groups].map(([place, rows]) => {
    const [sizes, loads] = [1, 2].map((column) => rows.map((row) => row[column]).filter((value) => value != null));
    return {
      time: Math.min((place + 0.5) * length * MINUTE_MS, serverNow() - PERIOD_MS), // the last is not over
      reach: 1.5 * length * MINUTE_MS,
      memory: sizes.length ? Math.max(...sizes) : null,
      utilization: loads.length ? loads.reduce((a, b) => a + b) / loads.length : null,
    };
  });
}

function addRecentPoint(gpu) {
  const now = serverNow();
  const known = gpu.memory_used != null && gpu.memory_total;
  const memory = known ? (100 * gpu.memory_used) / gpu.memory_total : null;
  // What came before the page was opened is taken from the record.
  const before = recentPoints.get(gpu.index) ?? pointsOf(day.cards[gpu.uuid] ?? [], 1);
  const kept = before.filter((point) => point.time < now && now - point.time <= RECENT_MS);
  recentPoints.set(gpu.index, [...kept, { time: now, reach: TIMEOUT_MS, memory, utilization: gpu.utilization }]);
}

function drawTable(table, rows) {
  table.hidden = !rows.length;
  drawList(table.tBodies[0], rows, () => document.createElement("tr"), (row, { texts, bold }) => {
    row.classList.toggle("notebook", Boolean(bold));
    texts.forEach((text, column) => write(row.cells[column] ?? row.insertCell(), text));
  });
}

function processRow({ notebook, name, pids, memory }) {
  const who = pids.length > 1 ? `${pids.length} processes` : pids[0];
  return { key: pids[0], texts: [notebook ?? name ?? "unidentified", who, bytes(memory)], bold: notebook != null };
}

function drawCard(card, gpu) {
  const points = recentPoints.get(gpu.index);
  const minutes = Math.max(1, Math.ceil((points.at(-1).time - points[0].time) / MINUTE_MS));
  writeAll(card, {
    h2: `GPU ${gpu.index} · ${gpu.name ?? "unknown"}`,
    ".problem": gpu.error ? `This card does not answer: ${gpu.error}. Check with nvidia-smi.` : "",
    ".notes": overview.notes.filter((note) => note.gpu === gpu.index).map((note) => note.text).join("\n"),
    "[data-field=memory]": usedOf(gpu),
    "[data-field=utilization]": figure(gpu.utilization, "%"),
    "[data-field=temperature]": figure(gpu.temperature, " °C"),
    "[data-field=power]": figure(gpu.power, " W"),
    ".since": `${minutes} min ago`,
  });
  drawLines(card.querySelector(".recent"), points, minutes * MINUTE_MS);
  drawLines(card.querySelector(".day"), pointsOf(day.cards[gpu.uuid] ?? [], MINUTES_PER_POINT), DAY_MS);
  const slices = gpu.mig_slices.map((slice, place) => ({ key: place, texts: [place, usedOf(slice)] }));
  drawTable(card.querySelector(".slices"), slices);
  drawTable(card.querySelector(".processes"), overview.processes.filter((p) => p.gpu === gpu.index).map(processRow));
}

function drawReadings() {
  overview.gpus.forEach(addRecentPoint);
  const gpus = overview.gpus.map((gpu) => ({ ...gpu, key: gpu.index }));
  drawList(document.getElementById("cards"), gpus, copyOf("card"), drawCard);
  const host = document.getElementById("host");
  host.hidden = false;
  writeAll(host, {
    ".problem": overview.host.is_low ? "RAM is running low. If it runs out, the system kills a kernel." : "",
    "[data-field=ram]": usedOf(overview.host),
    "[data-field=cpu]": figure(overview.host.cpu, "%"),
  });
  drawLines(host, pointsOf(day.host, MINUTES_PER_POINT), DAY_MS);
}

function drawRun(element, run) {
  const cell = run.cell == null ? "a cell" : `cell [${run.cell}]`;
  const isOver = !["running", "paused"].includes(run.state);
  const verb = run.state === "died" ? "died, last seen" : run.state;
  const after = run.took ? `after ${run.took.replaceAll(" ", "\u00a0")}` : "as it began";
  const outcome = isOver ? `${verb} at ${clockTime(run.since)}, ${after}` : run.state;
  writeAll(element, {
    ".outcome": `Run ${run.number} · ${cell} · ${outcome}`,
    code: run.source,
    ".details": run.details.join("\n"),
    ".notes": run.notes.map((note) => `%%fitbatch: ${note}`).join("\n"),
  });
}

// In words, over all its processes and cards.
function memoryHeldBy({ path, idle_since }) {
  const rows = overview?.processes.filter((row) => row.notebook === path) ?? [];
  if (!rows.length) return "";
  const isKnown = rows.some((row) => row.memory != null);
  const total = rows.reduce((sum, row) => sum + (row.memory ?? 0), 0);
  const held = `${isKnown ? bytes(total) : "memory"} on GPU ${rows.map((row) => row.gpu).join(", ")}`;
  return idle_since == null ? `Holds ${held}` : `Idle since ${clockTime(idle_since)}, and still holds ${held}`;
}

function drawNotebook(element, notebook) {
  const age = duration(serverNow() - notebook.since * 1000);
  const goesOn = ["running", "paused", "idle"].includes(notebook.state);
  element.dataset.state = notebook.state;
  writeAll(element, {
    ".state": notebook.state,
    ".path": notebook.path,
    ".since": goesOn ? `Since ${clockTime(notebook.since)}, for ${age}` : `At ${clockTime(notebook.since)}, ${age} ago`,
    ".holds": memoryHeldBy(notebook),
  });
  element.querySelector(".holds").classList.toggle("idle", notebook.idle_since != null);
  // A cell that is not on record may be running, and then all the runs are earlier ones.
  const current = notebook.runs[0]?.state === notebook.state ? 1 : 0;
  drawList(element.querySelector(".latest"), notebook.runs.slice(0, current), copyOf("run"), drawRun);
  drawList(element.querySelector(".earlier"), notebook.runs.slice(current), copyOf("run"), drawRun);
  element.querySelector("details").hidden = notebook.runs.length <= current;
}

function drawNotice() {
  const problems = new Set([overview?.problem, states?.problem, day.problem].filter(Boolean));
  const notice = document.getElementById("notice");
  write(notice, [...problems].join("\n"));
  notice.hidden = !problems.size;
}

async function read(route) {
  const abort = new AbortController();
  const timer = setTimeout(() => abort.abort(), TIMEOUT_MS);
  try {
    const headers = { "X-XSRFToken": document.body.dataset.xsrf };
    const response = await fetch(API + route, { headers, signal: abort.signal });
    if (response.ok) return { answer: await response.json() };
    if (response.status === 403) return { failure: "Not logged in: reload the page" };
    return { failure: (await response.json()).message };
  } catch {
    return { failure: "No answer from the server" };
  } finally {
    clearTimeout(timer);
  }
}

async function refreshReadings() {
  if (Date.now() - dayRead >= MINUTE_MS) {
    const { answer } = await read("day");
    if (answer) {
      day = answer;
      dayRead = Date.now();
    }
  }
  const { answer, failure } = await read("overview");
  if (answer) {
    overview = answer;
    clockOffset = answer.now * 1000 - Date.now();
    lastAnswer = new Date().toLocaleTimeString();
    drawReadings();
  }
  document.body.classList.toggle("stale", !answer);
  const age = lastAnswer ? ` · last read at ${lastAnswer}` : "";
  write(document.getElementById("status"), answer ? `Live · ${lastAnswer}` : failure + age);
}

async function refreshNotebooks() {
  const { answer } = await read("notebooks");
  document.body.classList.toggle("lost", !answer);
  if (answer) {
    states = answer;
    const notebooks = answer.notebooks.map((notebook) => ({ ...notebook, key: notebook.path }));
    drawList(document.getElementById("notebooks"), notebooks, copyOf("notebook"), drawNotebook);
  }
}

async function poll(refresh) {
  if (!document.hidden) {
    await refresh();
    drawNotice();
  }
  setTimeout(poll, PERIOD_MS, refresh);
}

// The server has set its login cookie by now; keep the token out of the history and bookmarks.
history.replaceState(null, "", location.pathname);
// Apart, so that the notebooks' states still arrive while the driver hangs.
poll(refreshReadings);
poll(refreshNotebooks);
