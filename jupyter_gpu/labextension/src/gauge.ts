/** Two small bars with the cards' memory and utilization, which link to the server's page. */

import { Gpu } from "./server";

const GIB = 2 ** 30;
const UNKNOWN = "–";

/** A bar with its figure. */
class Meter {
  readonly node = document.createElement("span");
  private fill = document.createElement("span");
  private figure = document.createElement("span");

  constructor(kind: string) {
    const track = document.createElement("span");
    track.className = "jupyter-gpu-track";
    track.append(this.fill);
    this.node.className = `jupyter-gpu-meter jupyter-gpu-${kind}`;
    this.node.append(track, this.figure);
  }

  show(share: number | null, text: string): void {
    this.fill.style.width = `${100 * (share ?? 0)}%`;
    this.figure.textContent = text;
  }
}

export class Gauge {
  readonly node = document.createElement("a");
  private label = document.createElement("span");
  private memory = new Meter("memory");
  private utilization = new Meter("utilization");

  constructor(page: string) {
    this.node.href = page;
    this.node.target = "_blank";
    this.node.rel = "noopener";
    this.node.append(this.label, this.memory.node, this.utilization.node);
  }

  /** Several cards show as the sum of their memory and the mean of their utilization. */
  show(gpus: Gpu[]): void {
    if (!gpus.length) return this.showOnly("No GPU", "The Jupyter server sees no NVIDIA GPU.");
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
  showOnly(label: string, reason: string): void {
    this.describe(label, reason);
    this.memory.node.hidden = this.utilization.node.hidden = true;
  }

  private describe(label: string, tooltip: string): void {
    this.label.textContent = label;
    this.node.title = `${tooltip}\nClick for the page with all cards and notebooks.`;
  }
}

function sum(values: number[]): number {
  return values.reduce((a, b) => a + b, 0);
}

function usedOf(used: number | null, total: number | null): string {
  if (used === null || !total) return UNKNOWN;
  const digits = total >= 100 * GIB ? 0 : 1;
  return `${(used / GIB).toFixed(digits)} / ${(total / GIB).toFixed(digits)} GiB`;
}

function percent(value: number | null): string {
  return value === null ? UNKNOWN : `${Math.round(value)}%`;
}

function inWords(gpu: Gpu): string {
  const figures = `memory ${usedOf(gpu.memory_used, gpu.memory_total)}, utilization ${percent(gpu.utilization)}`;
  return `GPU ${gpu.index} · ${gpu.name ?? "unknown"}: ${gpu.error ?? figures}`;
}
