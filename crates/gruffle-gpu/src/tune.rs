use std::sync::LazyLock;
static TUNE: LazyLock<Vec<(String, i64)>> = LazyLock::new(|| {
    std::env::var("T")
        .unwrap_or_default()
        .split(',')
        .filter_map(|s| s.split_once('='))
        .map(|(k, v)| (k.into(), v.parse().unwrap()))
        .collect()
});
pub fn get(name: &str, default: usize) -> usize {
    TUNE.iter().find(|(k, _)| k == name).map_or(default, |(_, v)| *v as usize)
}
pub fn defines(header: &str) -> String {
    let header = header.rsplit('/').next().unwrap();
    TUNE.iter()
        .filter_map(|(k, v)| {
            k.split_once('.')
                .filter(|(h, _)| *h == header || *h == "all")
                .map(|(_, k)| format!("#define {k} {v}\n"))
        })
        .collect()
}
pub fn headers(own: &'static [(&'static str, &'static str)]) -> &'static [(&'static str, &'static str)] {
    let Ok(dir) = std::env::var("K") else { return own };
    own.iter().map(|(name, _)| (*name, &*std::fs::read_to_string(format!("{dir}/{name}")).unwrap().leak())).collect::<Vec<_>>().leak()
}
