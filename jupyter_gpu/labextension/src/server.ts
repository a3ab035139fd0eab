/** The server extension's routes, and the parts of their answers that are used here. */

import { URLExt } from "@jupyterlab/coreutils";
import { ServerConnection } from "@jupyterlab/services";

const TIMEOUT_MS = 15_000;

export interface Gpu {
  index: number;
  name: string | null;
  memory_used: number | null;
  memory_total: number | null;
  utilization: number | null;
  error: string | null;
}

export interface Run {
  key: string;
  cell: number | null;
  state: "running" | "paused" | "finished" | "interrupted" | "failed" | "died";
  seconds: number;
  took: string | null;
  details: string[];
}

export interface Notebook {
  path: string;
  runs: Run[];
}

export class Server {
  constructor(private settings: ServerConnection.ISettings) {}

  get page(): string {
    return URLExt.join(this.settings.baseUrl, "jupyter-gpu");
  }

  gpus(): Promise<Gpu[]> {
    return this.read("gpus");
  }

  async notebooks(): Promise<Notebook[]> {
    const answer = await this.read<{ notebooks: Notebook[]; problem: string | null }>("notebooks");
    if (answer.problem) throw new Error(answer.problem);
    return answer.notebooks;
  }

  private async read<T>(route: string): Promise<T> {
    const url = URLExt.join(this.page, "api", route);
    const init = { signal: AbortSignal.timeout(TIMEOUT_MS) };
    const response = await ServerConnection.makeRequest(url, init, this.settings);
    if (!response.ok) throw new ServerConnection.ResponseError(response);
    return response.json();
  }
}
