/** A switch for browser notifications of long runs that end, and of any run that dies. */

import { Poll } from "@lumino/polling";

import { Run, Server } from "./server";

const SETTING = "jupyter-gpu:notify";
const PERIOD_MS = 5000;
const LONG_RUN_S = 60;
const ICON = `<svg viewBox="0 0 16 16" aria-hidden="true">
  <path d="M2.5 12 4 9.5V6.5a4 4 0 0 1 8 0v3l1.5 2.5zM6.5 14h3"/></svg>`;

export class Bell {
  readonly node = document.createElement("button");
  /** The runs that had ended at the last look, or null before the first. */
  private ended: Set<string> | null = null;
  private poll = new Poll({
    auto: false,
    factory: () => this.look(),
    frequency: { interval: PERIOD_MS, backoff: false },
    standby: "never", // a hidden tab is just where it is needed
  });

  constructor(private server: Server) {
    this.node.innerHTML = ICON;
    this.node.setAttribute("aria-label", "Notify me when a long run ends");
    this.node.onclick = () => void this.toggle();
    window.addEventListener("storage", (event) => event.key === SETTING && this.follow());
    this.follow();
  }

  /** Browsers offer notifications only over HTTPS and on localhost. */
  private get permission(): NotificationPermission {
    return window.isSecureContext && "Notification" in window ? Notification.permission : "denied";
  }

  private get isOn(): boolean {
    return this.permission === "granted" && localStorage.getItem(SETTING) === "on";
  }

  private async toggle(): Promise<void> {
    const wasOn = this.isOn;
    if (this.permission === "default") await Notification.requestPermission();
    localStorage.setItem(SETTING, wasOn ? "off" : "on");
    this.follow();
  }

  private follow(): void {
    const state = this.isOn ? "on" : "off";
    this.node.setAttribute("aria-pressed", String(this.isOn));
    this.node.title =
      this.permission === "denied"
        ? "This browser blocks notifications here. They need its permission, and HTTPS or localhost."
        : `Notifications are ${state} for runs of a minute or more that end, and for any that dies.`;
    this.ended = null;
    void (this.isOn ? this.poll.start() : this.poll.stop());
  }

  private async look(): Promise<void> {
    const notebooks = await this.server.notebooks();
    const before = this.ended;
    this.ended = new Set();
    for (const { path, runs } of notebooks) {
      for (const run of runs.filter((run) => run.state !== "running" && run.state !== "paused")) {
        this.ended.add(run.key);
        if (before && !before.has(run.key) && isNews(run)) notify(path, run);
      }
    }
  }
}

function isNews(run: Run): boolean {
  return run.state === "died" || run.seconds >= LONG_RUN_S;
}

function notify(path: string, run: Run): void {
  const cell = run.cell === null ? "a cell" : `cell [${run.cell}]`;
  // With the tag, several open tabs show one notification between them.
  const notification = new Notification(`${path}: ${cell} ${run.state}`, {
    body: [...(run.took ? [`After ${run.took}.`] : []), ...run.details].join("\n"),
    tag: run.key,
  });
  notification.onclick = () => window.focus();
}
