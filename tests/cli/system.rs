//! What the system around the command may lack, forbid or say twice.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::process::Command;

use serde_json::Value;

use crate::faults::limited;
use crate::shell::Shell;

#[test]
fn tuning_that_cannot_be_saved_fails() {
    let shell = Shell::new();
    let (status, notes) = limited(&shell, "-f 0", "tune relu n=3 --for 100ms --profile p.json");
    assert!(status == Some(1) && notes.contains("cannot be kept"), "{notes}");
    assert!(!notes.contains("[1/1]"), "it has tuned for nothing: {notes}");
    shell.write("shipped.toml", "[profile]\npath = 'p.json'\nread_only = true");
    shell.fails("tune relu n=3 --config shipped.toml --device cpu", 1, "cannot be kept");
}

#[test]
fn tuning_ends_though_a_compile_does_not() {
    let shell = Shell::new();
    shell.write_saxpy();
    let kernel = "[[kernel]]\nname = 'slow'\nsource = 'slow.comp'\ntune = { SIZE = [1, 2] }\nworkgroups = [1]";
    shell.write("slow.toml", format!("operation = 'saxpy'\n{kernel}"));
    // Only the second variant expands the macros, and its compiler is ended after 10 s.
    let macros = String::from_iter((1..40).map(|it| format!("#define M{it} M{0} M{0}\n", it - 1)));
    let main = "buffer Y { float y[]; }; void main() { y[0] += 1; }";
    shell.write(
        "slow.comp",
        format!("#version 450\n#define M0\n{macros}#if SIZE == 2\nM39\n#endif\n{main}"),
    );
    let tuned = shell.json("tune saxpy n=8 --for 3s --kernels . --device gpu --profile p.json");
    assert_eq!(tuned["shapes"][0]["finished"], false);
    let saved = fs::read_to_string(shell.0.path().join("p.json")).unwrap();
    assert!(saved.contains("plain") && !saved.contains("takes over"), "{saved}");
}

#[test]
fn sixteen_threads_start_in_two_gigabytes_of_addresses() {
    let shell = Shell::new();
    shell.write("wide.toml", "[devices]\nthreads = 16");
    let (status, notes) = limited(&shell, "-v 2000000", "devices --config wide.toml");
    assert_eq!(status, Some(0), "{notes}");
}

#[test]
fn a_second_user_of_a_shared_folder_adds_to_its_profile() {
    let shell = Shell::new();
    let path = |name: &str| shell.0.path().join(name);
    fs::set_permissions(path(""), Permissions::from_mode(0o777)).unwrap();
    shell.json("tune softmax rows=9 cols=99 --for 300ms --device cpu --profile p.json");
    for (name, mode) in [("p.json", 0o666), ("p.json.lock", 0o666), ("p.json.trials", 0o777)] {
        assert_eq!(path(name).metadata().unwrap().mode() & 0o777, mode, "{name}");
    }
    // Only root can be another user.
    if path("").metadata().unwrap().uid() == 0 {
        fs::copy(env!("CARGO_BIN_EXE_kernelyard"), path("kernelyard")).unwrap();
        let tune = || {
            let mut command = Command::new(path("kernelyard"));
            command.args("tune relu n=5 --for 300ms --device cpu --profile p.json".split(' '));
            let output = command.current_dir(path("")).uid(54_321).gid(54_321).output().unwrap();
            (output.status.code(), String::from_utf8(output.stderr).unwrap())
        };
        fs::set_permissions(path("p.json"), Permissions::from_mode(0o644)).unwrap();
        assert!(tune().1.contains("no profile that can be written"));
        fs::set_permissions(path("p.json"), Permissions::from_mode(0o666)).unwrap();
        fs::set_permissions(path("p.json.lock"), Permissions::from_mode(0o644)).unwrap();
        assert_eq!(tune().0, Some(0));
        let shown = shell.run("profile show p.json --device cpu").stdout;
        assert!(shown.contains("softmax") && shown.contains("relu"), "{shown}");
    }
}

#[test]
fn two_users_of_a_group_share_a_profile_though_one_dies_inside_a_save() {
    let shell = Shell::new();
    let path = |name: &str| shell.0.path().join(name);
    // Only root can be another user.
    if path("").metadata().unwrap().uid() != 0 {
        return;
    }
    std::os::unix::fs::chown(path(""), None, Some(54_320)).unwrap();
    fs::set_permissions(path(""), Permissions::from_mode(0o770)).unwrap();
    fs::copy(env!("CARGO_BIN_EXE_kernelyard"), path("kernelyard")).unwrap();
    // Each user has a group of their own, and the folder's as a second one.
    let run_as = |user: u32, limit: &str, line: &str| {
        let script = format!("ulimit -c 0 -f {limit}; exec ./kernelyard {line} --device cpu");
        let mut command = Command::new("bash");
        command.args(["-c", &script]).current_dir(path(""));
        // SAFETY: a forked child may make these calls, and the pointer is to one group.
        let become_user = move || unsafe {
            let failed = libc::setgroups(1, &54_320) | libc::setgid(user) | libc::setuid(user);
            if failed == 0 { Ok(()) } else { Err(std::io::Error::last_os_error()) }
        };
        // SAFETY: the closure neither allocates nor locks.
        unsafe { command.pre_exec(become_user) }.output().unwrap().status.code()
    };
    let tune_as = |user: u32, n: u32, name: &str| {
        let line = format!("tune relu n={n} --for 100ms --profile {name}");
        assert_eq!(run_as(user, "unlimited", &line), Some(0), "{line}");
    };
    for name in ["p.db", "p.json"] {
        tune_as(54_321, 5, name);
        tune_as(54_322, 6, name);
    }

    // The system ends this merge when the file grows, which is after it has overwritten some pages.
    shell.write("large.json", crate::migration::large_profile(300).to_string());
    let before = fs::read(path("p.db")).unwrap();
    assert_eq!(run_as(54_321, "200", "profile merge large.json --profile p.db"), None);
    assert!(fs::read(path("p.db")).unwrap()[..before.len()] != before);

    for (user, name) in [(54_322, "p.db"), (54_321, "p.json")] {
        tune_as(user, 7, name);
        let shown = shell.json(&format!("profile show {name} --device cpu"));
        let problems = shown["entries"].as_array().unwrap().iter().map(|it| &it["problem"]);
        assert_eq!(Vec::from_iter(problems), ["relu n=5", "relu n=6", "relu n=7"]);
    }
}

#[test]
fn a_profile_in_a_groups_folder_is_that_groups() {
    let shell = Shell::new();
    let path = |name: &str| shell.0.path().join(name);
    // Only root can give it to any group. For another user it stays in their own.
    let _ = std::os::unix::fs::chown(path(""), None, Some(54_321));
    fs::set_permissions(path(""), Permissions::from_mode(0o775)).unwrap();
    shell.json("tune softmax rows=9 cols=99 --for 300ms --device cpu --profile p.json");
    for name in ["p.json", "p.json.lock", "p.json.trials"] {
        let (file, folder) = (path(name).metadata().unwrap(), path("").metadata().unwrap());
        assert_eq!((file.gid(), file.mode() & 0o062), (folder.gid(), 0o060), "{name}");
    }
}

#[test]
fn what_the_first_release_filed_under_a_vaguer_key_is_this_cpus() {
    let shell = Shell::new();
    shell.json("tune softmax rows=9 cols=99 --for 300ms --device cpu --profile p.json");
    let read = || fs::read_to_string(shell.0.path().join("p.json")).unwrap();
    let keys = |text: &str| {
        let profile: Value = serde_json::from_str(text).unwrap();
        Vec::from_iter(profile["devices"].as_object().unwrap().keys().cloned())
    };
    let (own, exact) = (read(), keys(&read()).remove(0));
    let (model, rest) = exact.split_once("; ").unwrap();
    let model = if cfg!(all(target_os = "linux", target_arch = "x86_64")) {
        model
    } else {
        std::env::consts::ARCH
    };
    let vague = format!("{model}; {}; wgpu 31", rest.split([',', ';']).next().unwrap());
    assert_ne!(vague, exact);
    shell.write("p.json", own.replace(&exact, &vague));

    let chosen = &shell
        .json("explain softmax rows=9 cols=99 --frozen --device cpu --profile p.json")["chosen"];
    assert_ne!(chosen["samples"], 0);

    shell.json("profile merge p.json --out p.db --device cpu");
    shell.write("shipped.toml", "[profile]\npath = 'p.db'\nread_only = true");
    for (flags, key) in [("--config shipped.toml", &vague), ("--profile p.db", &exact)] {
        let line = format!("explain softmax rows=9 cols=99 --frozen --device cpu {flags}");
        assert_eq!(&shell.json(&line)["chosen"], chosen);
        let entries = shell.json("profile show p.db --device cpu")["entries"].take();
        assert!(entries[0]["device"] == *key && entries[1].is_null(), "{entries}");
    }

    shell.json("tune relu n=5 --for 100ms --device cpu --profile p.json");
    assert!(keys(&read()) == [exact] && read().contains("softmax rows=9"));
}

#[test]
#[cfg(target_os = "linux")]
fn a_driver_that_is_installed_twice_gives_one_gpu_and_another_back_end_none() {
    let shell = Shell::new();
    let drivers = fs::read_dir("/usr/share/vulkan/icd.d").unwrap().flatten();
    let software =
        drivers.map(|it| it.path()).find(|it| it.to_string_lossy().contains("lvp_icd")).unwrap();
    for name in ["a.json", "b.json"] {
        shell.write(name, fs::read(&software).unwrap());
    }
    let gpus = |name: &str, value: &str| {
        let output = shell.command("devices --json").env(name, value).output().unwrap();
        serde_json::from_slice::<Value>(&output.stdout).unwrap()["devices"]
            .as_array()
            .unwrap()
            .len()
            - 1
    };
    assert_eq!(gpus("VK_ICD_FILENAMES", "./a.json:./b.json"), 1);
    assert_eq!(gpus("WGPU_BACKEND", "dx12"), 0);
    assert_ne!(gpus("WGPU_BACKEND", "vulkan"), 0);
}

#[test]
fn glsl_without_its_compiler_says_what_to_install() {
    let shell = Shell::new();
    shell.write("k.toml", include_str!("../saxpy/kernels.toml").replace("plain.wgsl", "k.comp"));
    shell.write("k.comp", "#version 450\nvoid main() {}");
    let output =
        shell.command("kernels --kernels k.toml --device cpu").env("PATH", "").output().unwrap();
    assert!(String::from_utf8(output.stderr).unwrap().contains("GLSL needs `glslc`"));
}
