//! Headless Chromium, driven through `chromedriver`. Waits end on the page's own changes.

use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::support::client;

const FLAGS: [&str; 9] = [
    "--headless",
    "--window-size=1400,1400",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
];

/// Gives the texts of a selector's elements once they are as expected, or as they are on giving up.
const AWAIT_TEXTS: &str = "
    const [selector, expected, done] = arguments;
    const texts = () => [...document.querySelectorAll(selector)].map((found) => found.textContent);
    const check = () => JSON.stringify(texts()) === JSON.stringify(expected) && done(texts());
    new MutationObserver(check).observe(document, { subtree: true, childList: true, characterData: true, attributes: true });
    setTimeout(() => done(texts()), 25000);
    check();";

/// The page polls again only when it is done with the last answer.
const AWAIT_POLL: &str = "
    const [done, original] = [arguments[0], fetch];
    let calls = 0;
    window.fetch = (...request) => {
        if (++calls === 2) { window.fetch = original; done(); }
        return original(...request);
    };";

pub struct Browser {
    driver: Child,
    /// The driver's address, and the session's once there is one.
    url: String,
}

impl Browser {
    pub fn open(page: &str) -> Self {
        let mut driver = Command::new("chromedriver")
            .arg("--port=0")
            .stdout(Stdio::piped())
            .spawn()
            .expect("this test needs chromium and chromedriver on the path");
        let mut output = BufReader::new(driver.stdout.take().unwrap());
        let port = (&mut output).lines().find_map(|line| {
            line.ok()?
                .split_once("successfully on port ")?
                .1
                .trim_end_matches('.')
                .parse::<u16>()
                .ok()
        });
        std::thread::spawn(move || io::copy(&mut output, &mut io::sink()));
        let url = format!("http://127.0.0.1:{}/session", port.expect("chromedriver did not start"));
        let mut browser = Self { driver, url };

        // Chromium refuses to run as root with its sandbox on.
        let is_root = std::fs::metadata("/proc/self").unwrap().uid() == 0;
        let args: Vec<_> = FLAGS.into_iter().chain(is_root.then_some("--no-sandbox")).collect();
        let options = json!({ "goog:chromeOptions": { "args": args } });
        let session = browser.post("", json!({ "capabilities": { "alwaysMatch": options } }));
        browser.url = format!("{}/{}", browser.url, session["sessionId"].as_str().unwrap());
        browser.visit(page);
        browser
    }

    fn post(&self, path: &str, body: Value) -> Value {
        let mut response =
            client().post(format!("{}{path}", self.url)).send(body.to_string()).unwrap();
        let text = response.body_mut().read_to_string().unwrap();
        assert!(response.status().is_success(), "{path} {body}: {text}");
        serde_json::from_str::<Value>(&text).unwrap()["value"].take()
    }

    pub fn visit(&self, page: &str) {
        self.post("/url", json!({ "url": page }));
    }

    pub fn back(&self) {
        self.post("/back", json!({}));
    }

    fn emulate(&self, command: &str, params: Value) {
        self.post(
            "/goog/cdp/execute",
            json!({ "cmd": format!("Emulation.{command}"), "params": params }),
        );
    }

    pub fn set_width(&self, width: u32) {
        let metrics =
            json!({ "width": width, "height": 900, "deviceScaleFactor": 1, "mobile": false });
        self.emulate("setDeviceMetricsOverride", metrics);
    }

    pub fn set_color_scheme(&self, scheme: &str) {
        let features = [json!({ "name": "prefers-color-scheme", "value": scheme })];
        self.emulate("setEmulatedMedia", json!({ "features": features }));
    }

    /// Waits until the page has handled the answer to a poll that it began after this call.
    pub fn await_poll(&self) {
        self.post("/execute/async", json!({ "script": AWAIT_POLL, "args": [] }));
    }

    pub fn evaluate(&self, expression: &str) -> Value {
        self.post("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
    }

    pub fn count(&self, selector: &str) -> u64 {
        self.evaluate(&format!("document.querySelectorAll({}).length", json!(selector)))
            .as_u64()
            .unwrap()
    }

    /// Waits until the elements that `selector` finds have exactly these texts.
    #[track_caller]
    pub fn expect(&self, selector: &str, expected: &[&str]) {
        let shown = self
            .post("/execute/async", json!({ "script": AWAIT_TEXTS, "args": [selector, expected] }));
        assert_eq!(shown, json!(expected), "{selector}");
    }

    fn find(&self, selector: &str) -> Value {
        self.post("/element", json!({ "using": "css selector", "value": selector }))
    }

    /// Selects the text of a cell with the mouse.
    pub fn drag_over(&self, selector: &str) {
        let cell = format!("document.querySelector({})", json!(selector));
        let reach = self.evaluate(&format!("{cell}.clientWidth >> 1")).as_i64().unwrap() - 3;
        let to =
            |x| json!({ "type": "pointerMove", "origin": self.find(selector), "x": x, "y": 0 });
        let button = |action| json!({ "type": action, "button": 0 });
        let actions = [to(-reach), button("pointerDown"), to(reach), button("pointerUp")];
        self.post(
            "/actions",
            json!({ "actions": [{ "type": "pointer", "id": "mouse", "actions": actions }] }),
        );
    }

    fn act_on(&self, selector: &str, action: &str, body: Value) {
        let found = self.find(selector);
        let id = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.post(&format!("/element/{id}/{action}"), body);
    }

    pub fn click(&self, selector: &str) {
        self.act_on(selector, "click", json!({}));
    }

    pub fn type_into(&self, selector: &str, text: &str) {
        self.act_on(selector, "value", json!({ "text": text }));
    }

    /// Uncaught errors, refused resources and breaches of the page's policy.
    pub fn errors(&self) -> Value {
        self.post("/se/log", json!({ "type": "browser" }))
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Ending the session closes Chromium, which would outlive its driver.
        let _ = client().delete(&self.url).call();
        let _ = self.driver.kill();
        let _ = self.driver.wait();
    }
}
