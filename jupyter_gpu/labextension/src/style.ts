export const NARROW = "(max-width: 760px)";

export const STYLE = `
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
