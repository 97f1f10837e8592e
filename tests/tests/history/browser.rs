//! Headless Chromium, through its WebDriver.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tests::host::{Running, wait_until};

pub struct Browser {
    /// The browser is in its process group.
    _driver: Running,
    client: ureq::Agent,
    session: String,
    pub downloads: PathBuf,
}

impl Browser {
    /// It keeps all its files in `folder`.
    pub fn start(folder: &Path) -> Result<Self> {
        let log = folder.join("driver.log");
        let mut driver = Command::new("chromedriver");
        driver
            .arg("--port=0")
            .env("TMPDIR", folder)
            .env("HOME", folder);
        let driver = Running::start(driver.stdout(File::create(&log)?))?;
        let mut port = None;
        wait_until("the driver listens", || {
            let log = std::fs::read_to_string(&log)?;
            let rest = log.split_once("successfully on port ");
            port = rest.and_then(|(_, rest)| Some(rest.split_once('.')?.0.to_owned()));
            Ok(port.is_some())
        })?;
        let client = ureq::Agent::config_builder().proxy(None);
        let mut browser = Self {
            _driver: driver,
            client: client.http_status_as_error(false).build().into(),
            session: format!("http://127.0.0.1:{}/session", port.unwrap_or_default()),
            downloads: folder.join("downloads"),
        };
        let mut flags = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            "--window-size=1400,2000",
        ];
        flags.extend(
            rustix::process::geteuid()
                .is_root()
                .then_some("--no-sandbox"),
        );
        let wanted = json!({
            "goog:chromeOptions": { "args": flags, "prefs": { "download.default_directory": browser.downloads } },
            "goog:loggingPrefs": { "browser": "ALL" },
        });
        let session = browser.post("", json!({ "capabilities": { "alwaysMatch": wanted } }))?;
        browser.session += &format!("/{}", session["sessionId"].as_str().context("no session")?);
        Ok(browser)
    }

    pub fn post(&self, path: &str, body: Value) -> Result<Value> {
        let response =
            (self.client.post(format!("{}{path}", self.session))).send(body.to_string())?;
        let succeeded = response.status().is_success();
        let mut answer: Value = serde_json::from_reader(response.into_body().into_reader())?;
        ensure!(succeeded, "{path}: {}", answer["value"]["message"]);
        Ok(answer["value"].take())
    }

    /// The value of an expression, in which `texts(selector)` is the text of each visible match.
    pub fn value(&self, expression: &str) -> Result<Value> {
        let texts = "const texts = (selector) => [...document.querySelectorAll(selector)].filter((at) => at.checkVisibility()).map((at) => at.textContent)";
        let script = format!("{texts}; return {expression}");
        self.post("/execute/sync", json!({ "script": script, "args": [] }))
    }

    /// Waits until `expression` is true.
    pub fn until(&self, expression: &str) -> Result<()> {
        wait_until(expression, || Ok(self.value(expression)? == true))
            .with_context(|| format!("{:?}", self.value("document.body.innerText")))
    }

    fn element(&self, selector: &str) -> Result<Value> {
        self.post(
            "/element",
            json!({ "using": "css selector", "value": selector }),
        )
    }

    fn act(&self, selector: &str, action: &str, body: Value) -> Result<()> {
        let element = self.element(selector)?;
        let id = element
            .as_object()
            .and_then(|element| element.values().next()?.as_str());
        self.post(
            &format!("/element/{}/{action}", id.context("no element")?),
            body,
        )
        .map(drop)
    }

    pub fn click(&self, selector: &str) -> Result<()> {
        self.act(selector, "click", json!({}))
    }

    pub fn type_in(&self, selector: &str, text: &str) -> Result<()> {
        self.act(selector, "value", json!({ "text": text }))
    }

    /// Drags the mouse between two distances from the middle of an element.
    pub fn drag(&self, selector: &str, from: i32, to: i32) -> Result<()> {
        let origin = self.element(selector)?;
        let to_x = |x| json!({ "type": "pointerMove", "origin": origin, "x": x, "y": 0 });
        let button = |kind| json!({ "type": kind, "button": 0 });
        let steps = [
            to_x(from),
            button("pointerDown"),
            to_x(to),
            button("pointerUp"),
        ];
        let mouse = json!({ "type": "pointer", "id": "mouse", "actions": steps });
        self.post("/actions", json!({ "actions": [mouse] }))
            .map(drop)
    }

    /// If `PROFILER_SCREENSHOTS` names a folder, saves the page there in light and dark.
    pub fn photograph(&self, name: &str) -> Result<()> {
        let Some(folder) = std::env::var_os("PROFILER_SCREENSHOTS") else {
            return Ok(());
        };
        let devtools =
            |cmd, params| self.post("/goog/cdp/execute", json!({ "cmd": cmd, "params": params }));
        for scheme in ["dark", "light"] {
            let features = json!([{ "name": "prefers-color-scheme", "value": scheme }]);
            devtools(
                "Emulation.setEmulatedMedia",
                json!({ "features": features }),
            )?;
            let picture = devtools("Page.captureScreenshot", json!({}))?;
            let encoded = self.downloads.with_extension("base64");
            std::fs::write(&encoded, picture["data"].as_str().unwrap_or_default())?;
            let png = File::create(Path::new(&folder).join(format!("{name}-{scheme}.png")))?;
            tests::rig::output(Command::new("base64").arg("-d").arg(encoded).stdout(png))?;
        }
        Ok(())
    }
}
