//! Hugging Face's cache: its layout, its locks, and getting by on it alone.

use std::fs;
use std::sync::Barrier;

use super::mock::COMMIT;
use super::*;

const LATER_COMMIT: &str = "2222222222222222222222222222222222222222";

fn down() -> Server {
    Server::new(|_| Reply::status(503))
}

#[test]
#[cfg(unix)]
fn shards_are_laid_out_as_the_python_client_does() {
    let [first, second] = ["Q6_K/a #é-00001-of-00002.gguf", "Q6_K/a #é-00002-of-00002.gguf"];
    let files = [(first, weights()), (second, vec![2]), ("mmproj-Q6_K.gguf", vec![3]), (FILE, vec![4])];
    let (user, server) = (User::new(), Server::of(Files::new(files)));
    let path = user.hub(&server).gguf("owner/name:q6_k").unwrap();

    let (snapshot, hash) =
        (user.cached("models--owner--name/snapshots").join(COMMIT), mock::hash(first, &weights()));
    assert_eq!(path, snapshot.join(first));
    assert_eq!(path.read_link().unwrap(), PathBuf::from(format!("../../../blobs/{hash}")));
    assert_eq!(fs::read(snapshot.join(second)).unwrap(), [2]);
    assert_eq!(fs::read_to_string(user.cached("models--owner--name/refs/main")).unwrap(), COMMIT);
    assert!(user.cached(&format!(".locks/models--owner--name/{hash}.lock")).is_file());
    assert_eq!(server.downloads().len(), 2);

    fs::remove_file(snapshot.join(second)).unwrap();
    assert_fails(user.hub(&server).offline(true).gguf("owner/name:q6_k"), "lacks some of the shards");
}

#[test]
fn a_missing_type_lists_the_others() {
    let server = Server::of(Files::new([("m-Q8_0.gguf", vec![1]), ("m-F16.gguf", vec![2])]));
    assert_fails(
        User::new().hub(&server).gguf("owner/name:Q4_K_M"),
        "owner/name has no Q4_K_M file; it has F16, Q8_0",
    );
}

#[test]
fn the_same_bytes_are_downloaded_once_across_runs_and_commits() {
    let (user, server) = (User::new(), Server::of(one_file()));
    user.gets_the_file(&server);
    user.gets_the_file(&server);
    assert_eq!(server.downloads().len(), 1);

    let later = Server::of(Files { commit: LATER_COMMIT, ..one_file() });
    user.gets_the_file(&later);
    assert!(later.downloads().is_empty());
}

#[test]
fn a_deleted_blob_is_fetched_again() {
    let (user, server) = (User::new(), Server::of(one_file()));
    user.gets_the_file(&server);
    fs::remove_file(user.blob()).unwrap();
    user.gets_the_file(&server);
}

#[test]
fn a_shard_that_was_cut_short_is_completed() {
    let [first, second] = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"];
    let (user, server) = (User::new(), Server::of(Files::new([(first, vec![1]), (second, weights())])));
    let path = user.hub(&server).gguf(REPO).unwrap().with_file_name(second);
    let is_mended = || user.hub(&server).gguf(REPO).is_ok() && fs::read(&path).unwrap() == weights();
    cut_short(&path, 4000);
    assert!(is_mended());
    assert_eq!(server.offsets(), [0, 0, 4000]);

    // Without symbolic links the snapshot holds the file itself.
    fs::remove_file(&path).unwrap();
    fs::write(&path, &weights()[..10]).unwrap();
    assert!(is_mended());
}

#[test]
fn a_cached_file_serves_if_the_hub_withholds_its_size() {
    let user = User::new();
    user.gets_the_file(&Server::of(one_file()));
    let gated =
        Server::new(
            |request| if request.method == "HEAD" { Reply::status(503) } else { one_file().reply(request) },
        );
    user.gets_the_file(&gated);
    assert_eq!(gated.requests().len(), 2);
}

#[test]
fn the_cache_serves_when_the_hub_does_not() {
    let (user, down) = (User::new(), down());
    user.gets_the_file(&Server::of(one_file()));
    let path = user.hub(&down).offline(true).gguf(REPO).unwrap();
    assert!(down.requests().is_empty());
    assert_eq!(user.hub(&down).gguf(REPO).unwrap(), path);
    assert_eq!(down.requests().len(), 1);

    assert_fails(user.hub(&down).gguf("owner/name:Q8_0"), "503");
    assert_fails(user.hub(&down).offline(true).gguf("owner/name:Q8_0"), "as cached, owner/name has no Q8_0");
}

#[test]
fn a_file_of_an_earlier_commit_serves_but_not_one_of_another_branch() {
    let user = User::new();
    user.gets_the_file(&Server::of(one_file()));
    let later = Server::of(Files { commit: LATER_COMMIT, ..Files::new([("model-Q8_0.gguf", vec![1])]) });
    user.hub(&later).gguf("owner/name:Q8_0").unwrap();
    let earlier = || user.hub(&down()).gguf("owner/name:Q4_K_M");
    assert!(fs::read(earlier().unwrap()).unwrap() == weights());

    fs::write(user.cached("models--owner--name/refs/experiment"), COMMIT).unwrap();
    assert_fails(earlier(), "503");
}

#[test]
fn two_at_once_download_once() {
    // Neither learns the file's hash until both have found the cache empty.
    let both = Barrier::new(2);
    let server = Server::new(move |request| {
        if request.method == "HEAD" {
            both.wait();
        }
        one_file().reply(request)
    });
    let user = User::new();
    std::thread::scope(|scope| {
        scope.spawn(|| user.gets_the_file(&server));
        user.gets_the_file(&server);
    });
    assert_eq!(server.downloads().len(), 1);
}

#[test]
fn an_unwritable_cache_is_named() {
    let user = User::new();
    fs::write(user.0.path().join(".cache"), "").unwrap();
    assert_fails(user.hub(&Server::of(one_file())).gguf(REPO), "cannot write to");
}
