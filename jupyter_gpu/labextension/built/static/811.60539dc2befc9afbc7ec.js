"use strict";
(Array.isArray(self["webpackChunkjupyter_gpu"]) ? self["webpackChunkjupyter_gpu"] : (self["webpackChunkjupyter_gpu"] = [])).push([[811],{

/***/ 811
(__unused_webpack_module, __webpack_exports__, __webpack_require__) {

// ESM COMPAT FLAG
__webpack_require__.r(__webpack_exports__);

// EXPORTS
__webpack_require__.d(__webpack_exports__, {
  "default": () => (/* binding */ lib)
});

// EXTERNAL MODULE: consume shared module (default) @jupyterlab/services@* (singleton)
var services_singleton_ = __webpack_require__(587);
// EXTERNAL MODULE: consume shared module (default) @jupyterlab/statusbar@* (singleton)
var statusbar_singleton_ = __webpack_require__(464);
// EXTERNAL MODULE: consume shared module (default) @lumino/polling@* (singleton)
var polling_singleton_ = __webpack_require__(674);
// EXTERNAL MODULE: consume shared module (default) @lumino/widgets@* (singleton)
var widgets_singleton_ = __webpack_require__(356);
;// ./lib/bell.js
/** A switch for browser notifications of long runs that end, and of any run that dies. */

const SETTING = "jupyter-gpu:notify";
const PERIOD_MS = 5000;
const LONG_RUN_S = 60;
const ICON = `<svg viewBox="0 0 16 16" aria-hidden="true">
  <path d="M2.5 12 4 9.5V6.5a4 4 0 0 1 8 0v3l1.5 2.5zM6.5 14h3"/></svg>`;
class Bell {
    constructor(server) {
        this.server = server;
        this.node = document.createElement("button");
        /** The runs that had ended at the last look, or null before the first. */
        this.ended = null;
        this.poll = new polling_singleton_.Poll({
            auto: false,
            factory: () => this.look(),
            frequency: { interval: PERIOD_MS, backoff: false },
            standby: "never", // a hidden tab is just where it is needed
        });
        this.node.innerHTML = ICON;
        this.node.setAttribute("aria-label", "Notify me when a long run ends");
        this.node.onclick = () => void this.toggle();
        window.addEventListener("storage", (event) => event.key === SETTING && this.follow());
        this.follow();
    }
    /** Browsers offer notifications only over HTTPS and on localhost. */
    get permission() {
        return window.isSecureContext && "Notification" in window ? Notification.permission : "denied";
    }
    get isOn() {
        return this.permission === "granted" && localStorage.getItem(SETTING) === "on";
    }
    async toggle() {
        const wasOn = this.isOn;
        if (this.permission === "default")
            await Notification.requestPermission();
        localStorage.setItem(SETTING, wasOn ? "off" : "on");
        this.follow();
    }
    follow() {
        const state = this.isOn ? "on" : "off";
        this.node.setAttribute("aria-pressed", String(this.isOn));
        this.node.title =
            this.permission === "denied"
                ? "This browser blocks notifications here. They need its permission, and HTTPS or localhost."
                : `Notifications are ${state} for runs of a minute or more that end, and for any that dies.`;
        this.ended = null;
        void (this.isOn ? this.poll.start() : this.poll.stop());
    }
    async look() {
        const notebooks = await this.server.notebooks();
        const before = this.ended;
        this.ended = new Set();
        for (const { path, runs } of notebooks) {
            for (const run of runs.filter((run) => run.state !== "running" && run.state !== "paused")) {
                this.ended.add(run.key);
                if (before && !before.has(run.key) && isNews(run))
                    notify(path, run);
            }
        }
    }
}
function isNews(run) {
    return run.state === "died" || run.seconds >= LONG_RUN_S;
}
function notify(path, run) {
    const cell = run.cell === null ? "a cell" : `cell [${run.cell}]`;
    // With the tag, several open tabs show one notification between them.
    const notification = new Notification(`${path}: ${cell} ${run.state}`, {
        body: [...(run.took ? [`After ${run.took}.`] : []), ...run.details].join("\n"),
        tag: run.key,
    });
    notification.onclick = () => window.focus();
}

;// ./lib/gauge.js
/** Two small bars with the cards' memory and utilization, which link to the server's page. */
const GIB = 2 ** 30;
const UNKNOWN = "–";
/** A bar with its figure. */
class Meter {
    constructor(kind) {
        this.node = document.createElement("span");
        this.fill = document.createElement("span");
        this.figure = document.createElement("span");
        const track = document.createElement("span");
        track.className = "jupyter-gpu-track";
        track.append(this.fill);
        this.node.className = `jupyter-gpu-meter jupyter-gpu-${kind}`;
        this.node.append(track, this.figure);
    }
    show(share, text) {
        this.fill.style.width = `${100 * (share ?? 0)}%`;
        this.figure.textContent = text;
    }
}
class Gauge {
    constructor(page) {
        this.node = document.createElement("a");
        this.label = document.createElement("span");
        this.memory = new Meter("memory");
        this.utilization = new Meter("utilization");
        this.node.href = page;
        this.node.target = "_blank";
        this.node.rel = "noopener";
        this.node.append(this.label, this.memory.node, this.utilization.node);
    }
    /** Several cards show as the sum of their memory and the mean of their utilization. */
    show(gpus) {
        if (!gpus.length)
            return this.showOnly("No GPU", "The Jupyter server sees no NVIDIA GPU.");
        const measured = gpus.filter((gpu) => gpu.memory_used !== null && gpu.memory_total);
        const used = sum(measured.map((gpu) => gpu.memory_used ?? 0));
        const total = sum(measured.map((gpu) => gpu.memory_total ?? 0));
        const loads = gpus.flatMap((gpu) => gpu.utilization ?? []);
        const load = loads.length ? sum(loads) / loads.length : null;
        this.describe(gpus.length > 1 ? `${gpus.length} GPUs` : "GPU", gpus.map(inWords).join("\n"));
        this.memory.show(total ? used / total : null, usedOf(used, total));
        this.utilization.show(load === null ? null : load / 100, percent(load));
        this.memory.node.hidden = this.utilization.node.hidden = false;
    }
    /** Without figures, so that old ones never pass for current. */
    showOnly(label, reason) {
        this.describe(label, reason);
        this.memory.node.hidden = this.utilization.node.hidden = true;
    }
    describe(label, tooltip) {
        this.label.textContent = label;
        this.node.title = `${tooltip}\nClick for the page with all cards and notebooks.`;
    }
}
function sum(values) {
    return values.reduce((a, b) => a + b, 0);
}
function usedOf(used, total) {
    if (used === null || !total)
        return UNKNOWN;
    const digits = total >= 100 * GIB ? 0 : 1;
    return `${(used / GIB).toFixed(digits)} / ${(total / GIB).toFixed(digits)} GiB`;
}
function percent(value) {
    return value === null ? UNKNOWN : `${Math.round(value)}%`;
}
function inWords(gpu) {
    const figures = `memory ${usedOf(gpu.memory_used, gpu.memory_total)}, utilization ${percent(gpu.utilization)}`;
    return `GPU ${gpu.index} · ${gpu.name ?? "unknown"}: ${gpu.error ?? figures}`;
}

// EXTERNAL MODULE: consume shared module (default) @jupyterlab/coreutils@* (singleton)
var coreutils_singleton_ = __webpack_require__(67);
;// ./lib/server.js
/** The server extension's routes, and the parts of their answers that are used here. */


const TIMEOUT_MS = 15000;
class Server {
    constructor(settings) {
        this.settings = settings;
    }
    get page() {
        return coreutils_singleton_.URLExt.join(this.settings.baseUrl, "jupyter-gpu");
    }
    gpus() {
        return this.read("gpus");
    }
    async notebooks() {
        const answer = await this.read("notebooks");
        if (answer.problem)
            throw new Error(answer.problem);
        return answer.notebooks;
    }
    async read(route) {
        const url = coreutils_singleton_.URLExt.join(this.page, "api", route);
        const init = { signal: AbortSignal.timeout(TIMEOUT_MS) };
        const response = await services_singleton_.ServerConnection.makeRequest(url, init, this.settings);
        if (!response.ok)
            throw new services_singleton_.ServerConnection.ResponseError(response);
        return response.json();
    }
}

;// ./lib/style.js
const NARROW = "(max-width: 760px)";
const STYLE = `
.jupyter-gpu-gauge, .jupyter-gpu-gauge a, .jupyter-gpu-meter { display: flex; align-items: center; }
.jupyter-gpu-gauge {
  flex: none;
  padding: 0 4px;
  color: var(--jp-ui-font-color1);
  font: var(--jp-ui-font-size1) var(--jp-ui-font-family);
  font-variant-numeric: tabular-nums;
  white-space: nowrap;
}
.jupyter-gpu-gauge [hidden] { display: none; }
.jupyter-gpu-gauge a { gap: 8px; height: 100%; padding: 0 4px; color: inherit; text-decoration: none; }
.jupyter-gpu-gauge a:hover, .jupyter-gpu-gauge button:hover { background: var(--jp-layout-color2); }
.jupyter-gpu-meter { gap: 4px; }
.jupyter-gpu-memory { --fill: #3584e4; }
.jupyter-gpu-utilization { --fill: #1a9c6b; }
.jupyter-gpu-track { width: 28px; height: 6px; background: rgba(128, 128, 128, 0.3); }
.jupyter-gpu-track span { display: block; height: 100%; background: var(--fill); }
.jupyter-gpu-gauge button { height: 100%; padding: 0 5px; border: 0; background: none; color: inherit; cursor: pointer; }
.jupyter-gpu-gauge svg { display: block; width: 14px; fill: none; stroke: currentColor; stroke-linejoin: round; }
.jupyter-gpu-gauge [aria-pressed="true"] svg { fill: currentColor; }
.jupyter-gpu-gauge.jupyter-gpu-floating {
  position: fixed;
  right: 0;
  bottom: 0;
  height: 24px;
  border: 1px solid var(--jp-border-color2);
  background: var(--jp-layout-color1);
}
@media ${NARROW} {
  .jupyter-gpu-track { display: none; }
  .jupyter-gpu-gauge { padding: 0; font-size: var(--jp-ui-font-size0); }
}
`;

;// ./lib/index.js
/** Puts the gauge in sight. It asks the server and never a kernel, so a busy cell cannot stall it. */








const ID = "jupyter-gpu:gauge";
const lib_PERIOD_MS = 2000;
function activate(app, statusBar) {
    const server = new Server(app.serviceManager.serverSettings);
    const gauge = new Gauge(server.page);
    gauge.showOnly("GPU", "Reading…");
    const style = document.createElement("style");
    style.textContent = STYLE;
    document.head.append(style);
    const item = new widgets_singleton_.Widget();
    item.id = "jupyter-gpu-gauge";
    item.addClass("jupyter-gpu-gauge");
    item.node.append(gauge.node, new Bell(server).node);
    if (statusBar) {
        // Without a priority, a narrow window hides it.
        statusBar.registerStatusItem(ID, { item, align: "left", rank: 900, priority: 1 });
    }
    else {
        addWithoutStatusBar(app, item);
    }
    const poll = new polling_singleton_.Poll({
        factory: async () => {
            try {
                gauge.show(await server.gpus());
            }
            catch (error) {
                const status = error instanceof services_singleton_.ServerConnection.ResponseError ? error.response.status : 0;
                if (status === 404) {
                    item.dispose(); // the server extension is turned off
                    poll.dispose();
                }
                else {
                    const who = status === 503 ? "The NVIDIA driver" : "The Jupyter server";
                    gauge.showOnly("GPU: no answer", `${who} is not answering.`);
                }
            }
        },
        frequency: { interval: lib_PERIOD_MS, backoff: false },
        standby: "when-hidden",
    });
}
/** In Notebook 7 it stands beside the menus, or floats in a corner where it would push them out. */
function addWithoutStatusBar(app, item) {
    const narrow = window.matchMedia(NARROW);
    const place = () => {
        if (item.isDisposed)
            return;
        if (item.parent)
            item.parent = null;
        else if (item.isAttached)
            widgets_singleton_.Widget.detach(item);
        item.toggleClass("jupyter-gpu-floating", narrow.matches);
        if (narrow.matches)
            widgets_singleton_.Widget.attach(item, document.body);
        else
            app.shell.add(item, "menu", { rank: 10500 });
    };
    narrow.addEventListener("change", place);
    place();
}
const lib_plugin = {
    id: ID,
    description: "Shows GPU memory and utilization, and notifies of runs that end.",
    autoStart: true,
    optional: [statusbar_singleton_.IStatusBar],
    activate,
};
/* harmony default export */ const lib = (lib_plugin);


/***/ }

}]);