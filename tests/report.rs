//! The page of `kernelyard report`, in headless Chromium.
//!
//! The browser is driven through the DevTools protocol, on pipes, so that no port is opened.

#![cfg(all(unix, feature = "cli"))]

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::fs::MetadataExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(60);

const HOSTILE: &str = "</script><img src=x onerror=console.error(1)><!--<script>/*DATA*/&amp;";

/// A browser with one tab, and a folder for what it opens.
struct Browser {
    process: Child,
    messages: Receiver<Value>,
    session: Option<Value>,
    /// Since the page was opened.
    events: Vec<Value>,
    url: String,
    folder: TempDir,
}

impl Browser {
    fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let is_root = folder.path().metadata().unwrap().uid() == 0;
        // Chromium reads commands from descriptor 3, and answers on 4.
        let mut process = Command::new("sh")
            .args(["-c", r#"exec chromium "$@" 3<&0 4>&1 </dev/null >&2"#, "sh"])
            .args(["--headless", "--remote-debugging-pipe", "--disable-gpu", "--disable-quic"])
            .args(["--no-first-run", "--disable-background-networking", "--disable-sync"])
            .args(["--disable-component-update", "--no-proxy-server", "--window-size=1200,900"])
            .arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
            .arg(format!("--user-data-dir={}", folder.path().join("browser").display()))
            .args(is_root.then_some("--no-sandbox"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(folder.path().join("browser.log")).unwrap())
            .spawn()
            .unwrap();
        let (sender, messages) = mpsc::channel();
        let mut answers = BufReader::new(process.stdout.take().unwrap()).split(0);
        thread::spawn(move || {
            answers.try_for_each(|text| sender.send(serde_json::from_slice(&text.ok()?).ok()?).ok())
        });
        let mut browser =
            Self { process, messages, session: None, events: vec![], url: String::new(), folder };
        let tab = browser.call("Target.createTarget", json!({ "url": "about:blank" }));
        let tab = json!({ "targetId": tab["targetId"], "flatten": true });
        browser.session = Some(browser.call("Target.attachToTarget", tab)["sessionId"].take());
        for domain in ["Page", "Runtime", "Log", "Network"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        browser
    }

    fn receive(&self) -> Value {
        self.messages.recv_timeout(PATIENCE).unwrap_or_else(|error| {
            let log = fs::read_to_string(self.folder.path().join("browser.log")).unwrap();
            panic!("`chromium`, which must be on PATH, does not answer: {error}\n{log}")
        })
    }

    fn call(&mut self, method: &str, parameters: Value) -> Value {
        let mut command = json!({ "id": 1, "method": method, "params": parameters });
        if let Some(session) = &self.session {
            command["sessionId"] = session.clone();
        }
        // If the browser has gone, `receive` says why.
        let _ = self.process.stdin.as_ref().unwrap().write_all(format!("{command}\0").as_bytes());
        loop {
            let mut message = self.receive();
            if message["id"] == 1 {
                assert!(message["error"].is_null(), "{method}: {message}");
                return message["result"].take();
            }
            self.events.push(message);
        }
    }

    fn events(&self, method: &str) -> impl Iterator<Item = &Value> {
        self.events.iter().filter(move |event| event["method"] == method).map(|one| &one["params"])
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.folder.path().join(name), contents).unwrap();
    }

    fn kernelyard(&self, line: &str) -> Value {
        let output = Command::new(env!("CARGO_BIN_EXE_kernelyard"))
            .args(line.split(' '))
            .args(["--device", "cpu", "--json"])
            .current_dir(self.folder.path())
            .env("XDG_CACHE_HOME", self.folder.path())
            .output()
            .unwrap();
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    }

    fn open(&mut self, name: &str) {
        self.url = format!("file://{}", self.folder.path().join(name).display());
        self.events.clear();
        self.call("Page.navigate", json!({ "url": self.url }));
        while self.events("Page.loadEventFired").next().is_none() {
            self.events.push(self.receive());
        }
        // As the browser spells it.
        self.url = self.evaluate("location.href").as_str().unwrap().into();
    }

    /// Opens the report of p.json.
    fn open_report(&mut self) {
        self.kernelyard("report p.json --out r.html --no-profile");
        self.open("r.html");
    }

    fn show(devices: Value) -> Self {
        let mut browser = Self::start();
        browser.write("p.json", json!({ "format": 1, "devices": devices }).to_string());
        browser.open_report();
        browser
    }

    fn evaluate(&mut self, script: &str) -> Value {
        let request = json!({ "expression": script, "returnByValue": true, "awaitPromise": true });
        let mut answer = self.call("Runtime.evaluate", request);
        assert!(answer["exceptionDetails"].is_null(), "{script}: {answer}");
        answer["result"]["value"].take()
    }

    /// An expression in `it`, for each element that matches and is not hidden.
    fn each(&mut self, selector: &str, expression: &str) -> Vec<Value> {
        let all = format!("[...document.querySelectorAll({})]", json!(selector));
        let script = format!("{all}.filter(it => !it.closest('[hidden]')).map(it => {expression})");
        serde_json::from_value(self.evaluate(&script)).unwrap()
    }

    fn texts(&mut self, selector: &str) -> Vec<Value> {
        self.each(selector, "it.textContent")
    }

    /// The rows of the tables in an element, with bars between the cells that have text.
    fn rows(&mut self, selector: &str) -> Vec<Value> {
        let cells = "[...it.cells].map(cell => cell.textContent).filter(Boolean).join(' | ')";
        self.each(&format!("{selector} tbody tr"), cells)
    }

    fn set(&mut self, selector: &str, value: &str) {
        let notify = "['input', 'change'].map(type => it.dispatchEvent(new Event(type)))";
        let set =
            self.each(selector, &format!("(it.value = {}, {notify}, it.value)", json!(value)));
        assert_eq!(set, [value]);
    }

    /// With the mouse, so that it fails if something lies on top.
    fn click(&mut self, selector: &str) {
        let place = "(it.scrollIntoView({block: 'center'}), it.getBoundingClientRect().toJSON())";
        let [area] = &self.each(selector, place)[..] else { panic!("not one {selector}") };
        let middle = |from, size| area[from].as_f64().unwrap() + area[size].as_f64().unwrap() / 2.0;
        let (x, y) = (middle("x", "width"), middle("y", "height"));
        for kind in ["mousePressed", "mouseReleased"] {
            let event = json!({ "type": kind, "x": x, "y": y, "button": "left", "clickCount": 1 });
            self.call("Input.dispatchMouseEvent", event);
        }
    }

    fn background(&mut self, scheme: &str) -> Value {
        let features = json!([{ "name": "prefers-color-scheme", "value": scheme }]);
        self.call("Emulation.setEmulatedMedia", json!({ "features": features }));
        self.evaluate("getComputedStyle(document.body).backgroundColor")
    }

    fn settle(&mut self) {
        self.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done, 50)))");
    }

    /// All that reached the console: messages, exceptions, and the browser's own complaints.
    fn console(&self) -> Vec<String> {
        let kinds = ["Runtime.consoleAPICalled", "Runtime.exceptionThrown", "Log.entryAdded"];
        kinds.iter().flat_map(|kind| self.events(kind)).map(Value::to_string).collect()
    }

    /// All that the page asked for, but itself.
    fn requests(&self) -> Vec<&Value> {
        let urls = self.events("Network.requestWillBeSent").map(|sent| &sent["request"]["url"]);
        urls.filter(|url| **url != self.url).collect()
    }

    #[track_caller]
    fn assert_quiet(&mut self) {
        self.settle();
        assert_eq!((self.console(), self.requests()), (vec![], vec![]));
        let drawn = self.evaluate("document.querySelector('main').outerHTML").to_string();
        for slip in ["NaN", "Infinity", "undefined", "[object"] {
            assert!(!drawn.contains(slip), "{slip} in {drawn}");
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // It ends, with its helper processes, once its pipe is closed.
        drop(self.process.stdin.take());
        let deadline = Instant::now() + Duration::from_secs(10);
        while matches!(self.process.try_wait(), Ok(None)) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(20));
        }
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn candidate(kernel: &str, parameters: Value, microseconds: &[u64]) -> Value {
    let times = Vec::from_iter(microseconds.iter().map(|time| time * 1000));
    json!({ "kernel": kernel, "parameters": parameters, "identity": 1, "nanoseconds": times })
}

fn with(mut object: Value, key: &str, value: impl Into<Value>) -> Value {
    object[key] = value.into();
    object
}

fn winner(kernel: &str, parameters: Value, microseconds: &[u64]) -> Value {
    with(candidate(kernel, parameters, microseconds), "serving", true)
}

fn shape(flops: f64, bytes: u64, candidates: &[Value]) -> Value {
    json!({
        "extents": [], "guess": 1e-5, "updated": 1, "balance": 0.0,
        "flops": flops, "bytes": bytes, "candidates": candidates,
    })
}

fn device(operation: &str, shapes: Value) -> Value {
    json!({ "families": { operation: { "operation": operation, "shapes": shapes } } })
}

/// A GPU with four shapes, of which one was searched, and a CPU with two.
fn two_devices() -> Value {
    let tiled = |block, unroll| json!({ "BLOCK": block, "UNROLL": unroll });
    let searched = [
        with(candidate("plain", json!({}), &[90, 80, 400, 70]), "trusted", true),
        candidate("tiled", tiled(16, 1), &[40]),
        with(candidate("tiled", tiled(8, 1), &[1]), "identity", 7),
        candidate("tiled", tiled(16, 2), &[50]),
        with(candidate("tiled", tiled(4096, 1), &[]), "failure", "too large\n  at line 3"),
        winner("tiled", tiled(128, 2), &[40, 10, 20]),
        candidate("tiled", tiled(128, 4), &[]),
    ];
    let plain = [winner("plain", json!({}), &[2])];
    let gpu = json!({
        "mul m=8 n=8 k=8": shape(3999.0, 1000, &plain),
        "mul m=8 n=8 k=64": shape(0.0, 0, &plain),
        "mul m=64 n=8 k=8": shape(4e6, 1000, &[winner("wide", json!({}), &[2])]),
        "mul m=512 n=64 k=8": shape(4e5, 100_000, &searched),
    });
    let cpu = json!({
        "add n=1": shape(1.0, 12, &[winner("simd", json!({}), &[3000])]),
        "add n=2": shape(2.0, 24, &[]),
    });
    let evidence = json!({
        "operation": "mul", "candidate": "mul/tiled BLOCK=8", "why": "unwritten", "against": 1,
    });
    let gpu = with(device("mul", gpu), "quarantines", json!({ "7": evidence }));
    json!({ "CPU": device("add", cpu), "GPU": gpu })
}

fn numbers(values: Vec<Value>) -> Vec<f64> {
    values.iter().map(|value| value.as_f64().unwrap()).collect()
}

#[test]
fn each_section_has_the_profiles_figures() {
    let mut page = Browser::show(two_devices());
    assert_eq!(
        page.rows("#shapes"),
        [
            "m=8 n=8 k=8 | plain | 2.00 µs | 0.500 GB/s",
            "m=8 n=8 k=64 | plain | 2.00 µs | –",
            "m=64 n=8 k=8 | wide | 2.00 µs | 2.00 TFLOP/s",
            "m=512 n=64 k=8 | tiled BLOCK=128 UNROLL=2 | 20.0 µs | 20.0 GFLOP/s",
        ]
    );
    assert_eq!(page.texts("#legend li"), ["plain (2)", "wide (1)", "tiled (1)"]);
    let across = numbers(page.each("#map .mark", "it.getCTM().e"));
    let [m8, m64, m512] = across[..] else { panic!("{across:?}") };
    assert!(m8 < m64 && (m64 - m8 - (m512 - m64)).abs() < 0.1, "not a log scale: {across:?}");

    assert_eq!(page.texts("#problem"), ["mul m=512 n=64 k=8"]);
    let verdict = "This device's choice is tiled BLOCK=128 UNROLL=2: 20.0 µs, 20.0 GFLOP/s, \
        4.00× as fast as the first one. 7 candidates tried, 2 rejected.";
    assert_eq!(page.texts("#verdict"), [verdict]);
    assert_eq!(
        page.rows("#candidates"),
        [
            "tiled BLOCK=128 UNROLL=2 | 20.0 µs | 3 | 20.0 GFLOP/s | chosen",
            "tiled BLOCK=16 UNROLL=1 | 40.0 µs | 1 | 10.0 GFLOP/s | unproven",
            "tiled BLOCK=16 UNROLL=2 | 50.0 µs | 1 | 8.00 GFLOP/s | unproven",
            "plain | 80.0 µs | 4 | 5.00 GFLOP/s | trusted",
            "tiled BLOCK=128 UNROLL=4 | – | 0 | – | unproven",
        ]
    );
    // 10 to 40 µs, on a scale that ends at twice the slowest median.
    let spread = numbers(page.each(".chosen .whisker", "parseFloat(it.style.width)"));
    assert!((spread[0] - 100.0 * 4f64.log(16.0)).abs() < 0.1, "{spread:?}");
    assert_eq!(
        page.rows("#effects"),
        [
            "16 | 40.0 µs | 2.00×",
            "128 | 20.0 µs | 1.00×",
            "1 | 40.0 µs | 2.00×",
            "2 | 20.0 µs | 1.00×",
        ]
    );

    // The line stays level at the slower third dot, and the wrong kernel's 1 µs is no best.
    let dots = numbers(page.each("#curve .trial", "+it.getAttribute('cy')"));
    let steps = "it.getAttribute('d').split('V').slice(1).map(parseFloat)";
    let steps = page.each("#curve .best", steps)[0].as_array().unwrap().clone();
    assert_eq!(numbers(steps), [dots[0], dots[1], dots[1], dots[3]]);
    assert_eq!(
        page.each("#curve svg", "it.ariaLabel"),
        ["From 80.0 µs to 20.0 µs at candidate 6 of 7"]
    );

    assert_eq!(
        page.rows("#rejected"),
        [
            "tiled BLOCK=8 UNROLL=1 | unwritten",
            "tiled BLOCK=4096 UNROLL=1 | too large\n  at line 3"
        ]
    );
    assert_eq!(page.rows("#quarantines"), ["mul/tiled BLOCK=8 | GPU | unwritten"]);

    assert_ne!(page.background("light"), page.background("dark"));
    let phone = json!({ "width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": false });
    page.call("Emulation.setDeviceMetricsOverride", phone);
    page.settle();
    assert_eq!(page.each("html", "it.scrollWidth - it.clientWidth"), [0]);
    page.assert_quiet();
}

#[test]
fn the_mouse_and_the_keys_pick_a_shape() {
    let mut page = Browser::show(two_devices());
    for expected in ["m=8 n=8 k=8", "m=8 n=8 k=64", "m=8 n=8 k=8"] {
        page.click("#map .series-0");
        assert_eq!(page.texts("#problem"), [format!("mul {expected}")]);
        assert_eq!(page.texts("#shapes label:has(:checked)"), [expected]);
    }
    page.click("#shapes tr:nth-child(2) td:last-child");
    assert_eq!(page.texts("#problem"), ["mul m=8 n=8 k=64"]);
    let down = json!({ "type": "keyDown", "key": "ArrowDown", "windowsVirtualKeyCode": 40 });
    page.call("Input.dispatchKeyEvent", down);
    assert_eq!(page.rows("#candidates"), ["wide | 2.00 µs | 1 | 2.00 TFLOP/s | chosen"]);

    page.set("#up", "k");
    assert_eq!(page.texts("#map .title"), ["m", "k"]);
    assert_eq!(page.texts("#map .mark").len(), 4);
    for (filter, shapes) in [("k=8 plain", 1), ("k=6", 0), ("WIDE", 1), ("", 4)] {
        page.set("#filter", filter);
        assert_eq!((page.rows("#shapes").len(), page.texts("#map .mark").len()), (shapes, shapes));
    }

    page.set("#device", "CPU");
    assert_eq!(page.texts("#map .title"), ["n", "time"]);
    assert_eq!(page.rows("#shapes"), ["n=1 | simd | 3.00 ms | 0.000 GB/s", "n=2 | – | – | –"]);
    page.click("#shapes tr:nth-child(2)");
    assert_eq!(page.texts("#verdict"), ["No choice yet. 0 candidates tried, 0 rejected."]);
    page.assert_quiet();
}

#[test]
fn names_and_messages_stay_text() {
    let candidates = [
        winner(HOSTILE, json!({ "__proto__": HOSTILE }), &[1]),
        candidate(HOSTILE, json!({ "__proto__": "constructor" }), &[2]),
        with(candidate("__proto__", json!({}), &[]), "failure", HOSTILE),
    ];
    let other = [winner("__proto__", json!({}), &[1])];
    let shapes = json!({
        format!("{HOSTILE} __proto__=1"): shape(0.0, 0, &candidates),
        format!("{HOSTILE} __proto__=a<img>"): shape(0.0, 0, &other),
    });
    let evidence = json!({ "operation": "", "candidate": HOSTILE, "why": HOSTILE, "against": 1 });
    let device = with(device(HOSTILE, shapes), "quarantines", json!({ "7": evidence }));
    let mut page = Browser::show(json!({ HOSTILE: device }));

    assert_eq!(page.texts("#pickers option"), [HOSTILE; 2]);
    assert_eq!(page.texts("#legend li"), [format!("{HOSTILE} (1)"), "__proto__ (1)".into()]);
    assert_eq!(page.texts("#map .title"), ["__proto__", "time"]);
    assert_eq!(page.texts(".chosen .name"), [format!("{HOSTILE} __proto__={HOSTILE}")]);
    assert_eq!(page.texts("#effects td:first-child"), [HOSTILE, "constructor"]);
    assert_eq!(page.texts("#rejected td"), ["__proto__", HOSTILE]);
    assert_eq!(page.texts("#quarantines td"), [HOSTILE; 3]);
    assert_eq!(page.evaluate("[document.images.length, document.scripts.length]"), json!([0, 2]));
    page.assert_quiet();
}

#[test]
fn an_empty_profile_says_so_and_a_real_one_is_drawn() {
    let mut page = Browser::show(json!({}));
    assert_eq!(page.texts("#empty").len(), 1);
    assert_eq!(page.texts("h2, h3"), ["Quarantines, on all devices"]);
    page.assert_quiet();

    page.write("shapes.csv", "rows,cols\n64,100\n");
    page.kernelyard("run --op softmax shapes.csv --for 500ms --profile p.json");
    let entry = page.kernelyard("profile show p.json --no-profile")["entries"][0].take();
    page.open_report();
    assert!(page.texts("#empty").is_empty());
    assert_eq!(page.texts("#problem"), ["softmax rows=64 cols=100"]);
    assert_eq!(page.texts("#shapes td:nth-child(2)"), [entry["choice"].clone()]);
    assert_eq!(page.rows("#candidates").len(), entry["candidates"].as_array().unwrap().len());
    // The table's figures come from the runtime's median, and a candidate's from the page's own.
    let figures = page.texts("#shapes td.number");
    assert_eq!(page.texts(".chosen td:is(:nth-child(2), :nth-child(5))"), figures);
    assert!(figures[1].as_str().unwrap().ends_with(" GB/s"), "{figures:?}");
    page.assert_quiet();
}

#[test]
fn thousands_of_shapes_come_in_pages() {
    let variants = |count| {
        let variant =
            |at: u64| candidate("tiled", json!({ "A": at % 10, "B": at / 10 }), &[1 + at]);
        Vec::from_iter((0..count).map(variant))
    };
    let shapes = (0..5000).map(|at| {
        let mut candidates = variants(if at == 4999 { 199 } else { 0 });
        candidates.push(winner(&format!("kernel{}", at % 10), json!({}), &[1]));
        (format!("mul m={} n={}", 1 + at / 50, 1 + at % 50), shape(1.0, 1, &candidates))
    });
    let mut page = Browser::show(json!({ "GPU": device("mul", shapes.collect()) }));
    assert_eq!(page.texts("#map .mark").len(), 5000);
    assert_eq!(page.texts("#legend li:last-child"), ["4 others (2000)"]);
    assert_eq!(page.rows("#candidates").len(), 200);
    assert_eq!(page.texts("#shapes label:has(:checked)"), ["m=100 n=50"]);
    page.click("#previous");
    assert_eq!(page.texts("#count"), ["4801–4900 of 5,000 shapes"]);
    assert_eq!(page.rows("#shapes").len(), 100);
    page.assert_quiet();
}

#[test]
fn the_checks_catch_errors_and_requests() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/pixel", listener.local_addr().unwrap());
    // Each connection is closed unanswered, so that the page's load ends.
    thread::spawn(move || listener.incoming().for_each(drop));
    let mut page = Browser::start();
    let script = "<script>console.error('logged'); throw new Error('thrown')</script>";
    page.write("control.html", format!("<!doctype html><img src='{url}'>{script}"));
    page.open("control.html");
    page.settle();
    assert_eq!(page.requests(), [url.as_str()]);
    let console = page.console().concat();
    assert!(console.contains("logged") && console.contains("Error: thrown"), "{console}");

    // In a report, the policy stops the same request, and that is caught too.
    page.write("p.json", r#"{ "format": 1, "devices": {} }"#);
    page.open_report();
    page.evaluate(&format!("fetch('{url}').catch(() => {{}})"));
    page.settle();
    assert!(page.console().concat().contains("Content Security Policy"), "{:?}", page.console());
}
