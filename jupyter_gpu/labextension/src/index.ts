/** Puts the gauge in sight. It asks the server and never a kernel, so a busy cell cannot stall it. */

import type { JupyterFrontEnd, JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ServerConnection } from "@jupyterlab/services";
import { IStatusBar } from "@jupyterlab/statusbar";
import { Poll } from "@lumino/polling";
import { Widget } from "@lumino/widgets";

import { Bell } from "./bell";
import { Gauge } from "./gauge";
import { Server } from "./server";
import { NARROW, STYLE } from "./style";

const ID = "jupyter-gpu:gauge";
const PERIOD_MS = 2000;

function activate(app: JupyterFrontEnd, statusBar: IStatusBar | null): void {
  const server = new Server(app.serviceManager.serverSettings);
  const gauge = new Gauge(server.page);
  gauge.showOnly("GPU", "Reading…");

  const style = document.createElement("style");
  style.textContent = STYLE;
  document.head.append(style);
  const item = new Widget();
  item.id = "jupyter-gpu-gauge";
  item.addClass("jupyter-gpu-gauge");
  item.node.append(gauge.node, new Bell(server).node);
  if (statusBar) {
    // Without a priority, a narrow window hides it.
    statusBar.registerStatusItem(ID, { item, align: "left", rank: 900, priority: 1 });
  } else {
    addWithoutStatusBar(app, item);
  }

  const poll: Poll = new Poll({
    factory: async () => {
      try {
        gauge.show(await server.gpus());
      } catch (error) {
        const status = error instanceof ServerConnection.ResponseError ? error.response.status : 0;
        if (status === 404) {
          item.dispose(); // the server extension is turned off
          poll.dispose();
        } else {
          const who = status === 503 ? "The NVIDIA driver" : "The Jupyter server";
          gauge.showOnly("GPU: no answer", `${who} is not answering.`);
        }
      }
    },
    frequency: { interval: PERIOD_MS, backoff: false },
    standby: "when-hidden",
  });
}

/** In Notebook 7 it stands beside the menus, or floats in a corner where it would push them out. */
function addWithoutStatusBar(app: JupyterFrontEnd, item: Widget): void {
  const narrow = window.matchMedia(NARROW);
  const place = () => {
    if (item.isDisposed) return;
    if (item.parent) item.parent = null;
    else if (item.isAttached) Widget.detach(item);
    item.toggleClass("jupyter-gpu-floating", narrow.matches);
    if (narrow.matches) Widget.attach(item, document.body);
    else app.shell.add(item, "menu", { rank: 10_500 });
  };
  narrow.addEventListener("change", place);
  place();
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: ID,
  description: "Shows GPU memory and utilization, and notifies of runs that end.",
  autoStart: true,
  optional: [IStatusBar],
  activate,
};

export default plugin;
