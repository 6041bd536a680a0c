//! Keeps a shared library loaded after `dlclose`.
//!
//! Each thread that has allocated runs the library's code as it exits, and the collector runs it always.

use std::mem::MaybeUninit;

#[cfg_attr(target_os = "linux", unsafe(link_section = ".init_array"))]
#[cfg_attr(target_os = "macos", unsafe(link_section = "__DATA,__mod_init_func,mod_init_funcs"))]
#[used]
static AT_LOAD: extern "C" fn() = keep_loaded;

extern "C" fn keep_loaded() {
    let mut found = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills `found` if it succeeds, and the name lives as long as this code.
    // `RTLD_NOLOAD` loads nothing, so it runs no constructor.
    unsafe {
        if libc::dladdr((&raw const AT_LOAD).cast(), found.as_mut_ptr()) != 0 {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
            libc::dlopen(found.assume_init().dli_fname, flags);
        }
    }
}
