// Packs the compiled sources in lib/ as a prebuilt extension, in built/.
//
// JupyterLab's own builder takes the versions of the shared packages from the JupyterLab that is
// installed, so its output differs from machine to machine. This one depends on the lock file alone.

const fs = require("node:fs");
const path = require("node:path");
const webpack = require("webpack");

const { name, version, description, license, devDependencies } = require("./package.json");

const built = path.join(__dirname, "built");
// The application supplies all of these, so that none is in the bundle.
const shared = Object.fromEntries(
  Object.keys(devDependencies)
    .filter((each) => /^@(jupyterlab|lumino)\//.test(each))
    .map((each) => [each, { import: false, singleton: true, requiredVersion: false }]),
);

const config = {
  mode: "production",
  context: __dirname,
  entry: {},
  optimization: { minimize: false },
  // The server lets browsers cache these files for good, so their names follow their content.
  output: { path: path.join(built, "static"), filename: "[name].[contenthash].js", clean: true },
  plugins: [
    new webpack.container.ModuleFederationPlugin({
      name,
      library: { type: "var", name: ["_JUPYTERLAB", name] },
      filename: "remoteEntry.[contenthash].js",
      exposes: { "./extension": "./lib/index.js" },
      shared,
    }),
  ],
};

webpack(config, (error, stats) => {
  if (error || stats.hasErrors() || stats.hasWarnings()) {
    throw error ?? new Error(stats.toString("errors-warnings"));
  }
  const entry = fs.readdirSync(config.output.path).find((file) => file.startsWith("remoteEntry."));
  const jupyterlab = { extension: true, _build: { load: `static/${entry}`, extension: "./extension" } };
  const manifest = { name, version, description, license, jupyterlab };
  fs.writeFileSync(path.join(built, "package.json"), JSON.stringify(manifest, null, 2) + "\n");
});
